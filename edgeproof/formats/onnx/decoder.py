"""Translate a graph into ONNX. Every value is [batch, tokens, features], with heads flattened."""

import math
from collections.abc import Collection
from functools import partial, reduce

import torch
from torch import Tensor

from edgeproof.formats.onnx import matrix, wide, widen
from edgeproof.formats.onnx.attention import Sequence
from edgeproof.formats.onnx.builder import BUFFER_VALUES, END, Builder
from edgeproof.graph import nodes as n
from edgeproof.quantize.rounding import Quantized, stack
from edgeproof.quantize.store import EMBEDDING, Weights

ACTIVATIONS = {"gelu": "Gelu", "gelu_tanh": "FastGelu", "tanh": "Tanh"}


class Decoder:
    def __init__(
        self, b: Builder, graph: n.Graph, weights: Weights, half: Collection[str], context: int
    ) -> None:
        """The nodes named in `half` compute in fp16."""
        self.b, self.graph, self.weights, self.half = b, graph, weights, half
        self.tokens = b.input("input_ids", torch.int64, "batch_size", "sequence_length")
        mask = b.input("attention_mask", torch.int64, "batch_size", "total_sequence_length")
        self.keep = b.input("num_logits_to_keep", torch.int64)
        self.sequence = Sequence(b, graph, self.tokens, mask, context)
        self.widest = BUFFER_VALUES // context
        self.mlps = wide.wide_mlps(graph, self.widest)
        self.inner = set[n.Node]().union(*self.mlps.values())
        self.values: dict[str, dict[torch.dtype, str]] = {}
        self.tail = {node.name for node in graph.nodes[graph.tail_start :]}
        b.scope = graph.head.name
        self.head = matrix.store(b, self.stored(graph.head), self.dtype(graph.head))
        quantised = isinstance(self.head[0], matrix.Packed)
        self.slow = widen.lacks_kernel(b) if quantised and not half and widen.fits(graph) else None

    def build(self) -> None:
        b, graph = self.b, self.graph
        for index, node in enumerate(graph.nodes):
            b.scope = node.name
            if index == graph.tail_start:
                self.drop_unwanted_tokens(graph.live_at(index))
            # It may have been fused into an earlier node, or be left to a later one.
            if node.name not in self.values and node not in self.inner:
                self.put(node, self.translate(node))
        b.output("logits", torch.float32, "batch_size", "kept_length", graph.vocabulary)
        b.outputs.insert(0, b.outputs.pop())
        b.node("Identity", [self.get(graph.nodes[-1].name, torch.float32)], ["logits"])

    def dtype(self, node: n.Node) -> torch.dtype:
        return torch.float16 if node.name in self.half else torch.float32

    def put(self, node: n.Node, value: str) -> None:
        self.values[node.name] = {self.dtype(node): value}

    def get(self, name: str, dtype: torch.dtype) -> str:
        forms = self.values[name]
        if dtype not in forms:
            forms[dtype] = self.b.cast(next(iter(forms.values())), dtype)
        return forms[dtype]

    def stored(self, node: n.Linear) -> Quantized | Tensor:
        return self.weights.matrix(node.name) or self.weights.tensor(node.weight)

    def drop_unwanted_tokens(self, live: list[str]) -> None:
        start = self.b.op("Unsqueeze", self.b.op("Sub", 0, self.keep), [0])  # -0 keeps them all.
        for name in live:
            node = self.graph.by_name[name]
            self.put(node, self.b.op("Slice", self.get(name, self.dtype(node)), start, [END], [1]))

    def translate(self, node: n.Node) -> str:
        b, dtype = self.b, self.dtype(node)
        if isinstance(node, n.Embed):
            return b.cast(self.embed(node), dtype)
        if isinstance(node, n.Linear) and node in self.mlps:
            return self.wide_mlp(node)
        x, *others = (self.get(name, dtype) for name in node.inputs)
        match node:
            case n.Linear():
                return self.linear(node, x)
            case n.Norm():
                return self.biased(node, self.norm(node, x))
            case n.Rope():
                return self.sequence.rope(node, x, dtype)
            case n.Attention():
                return self.sequence.attend(node, x, others[0], others[1], dtype)
            case n.Activation():
                return self.activate(node, x)
            case n.Add():
                return self.add(node, x, others[0])
            case n.Mul():
                return b.op("Mul", x, others[0])
            case n.Scale():
                return b.op("Mul", x, torch.tensor(node.factor, dtype=dtype))
            case n.Reshape():
                return x
            case n.Slice():
                x = b.op("Reshape", x, [0, 0, *self.graph.input_shape(node)])
                part = b.op("Slice", x, [node.start], [node.start + node.shape[-1]], [-1])
                return b.op("Reshape", part, [0, 0, math.prod(node.shape)])

    def embed(self, node: n.Embed) -> str:
        if self.graph.tied:
            return matrix.look_up(self.b, self.tokens, self.head)
        table = self.weights.matrix(EMBEDDING) or self.weights.tensor(node.weight)
        return matrix.look_up(self.b, self.tokens, matrix.store(self.b, table, self.dtype(node)))

    def linear(self, node: n.Linear, x: str) -> str:
        """Quantised layers that read one value, such as q, k and v, are multiplied as one."""
        b, dtype = self.b, self.dtype(node)
        if node is self.graph.head:
            return self.biased(node, b.concat([self.multiply(x, p) for p in self.head], 2))
        first = self.stored(node)
        if isinstance(first, Tensor):
            return self.biased(node, self.product(x, first, dtype))
        group = {
            reader: found
            for reader in self.graph.readers(node.inputs[0])
            if isinstance(reader, n.Linear)
            and reader not in self.inner
            and self.alike(reader, node)
            and (found := self.weights.matrix(reader.name))
            and (found.bits, found.group) == (first.bits, first.group)
        }
        if sum(reader.shape[0] for reader in group) > self.widest:
            group = {node: first}
        parts = [self.product(x, stack(group.values()), dtype)]
        if len(group) > 1:
            whole, parts = parts[0], [b.name("Split") for _ in group]
            b.node("Split", [whole, [reader.shape[0] for reader in group]], parts, axis=2)
        for reader, part in zip(group, parts, strict=True):
            self.put(reader, self.biased(reader, part))
        return self.get(node.name, dtype)

    def wide_mlp(self, last: n.Linear) -> str:
        """A run of its inner columns at a time."""
        stored, dtype = self.stored(last), self.dtype(last)
        group = 1 if isinstance(stored, Tensor) else stored.group
        products = (
            self.product(self.columns(last, 0, span), matrix.columns(stored, span), dtype)
            for span in wide.spans(self.graph.input_shape(last)[0], self.widest, group)
        )
        return self.biased(last, reduce(partial(self.b.op, "Add"), products))

    def columns(self, reader: n.Node, index: int, span: slice) -> str:
        """Some columns of an input that lies inside a wide MLP."""
        b, node = self.b, self.graph.by_name[reader.inputs[index]]
        dtype = self.dtype(node)
        match node:
            case n.Linear():
                stored = self.stored(node)
                rows = stored[span] if isinstance(stored, Tensor) else stored.rows(span)
                y = self.product(self.get(node.inputs[0], dtype), rows, dtype)
                if node.bias:
                    y = b.op("Add", y, self.weights.tensor(node.bias)[span].to(dtype))
            case n.Slice():
                y = self.columns(node, 0, slice(node.start + span.start, node.start + span.stop))
            case n.Activation():
                y = self.activate(node, self.columns(node, 0, span))
            case _:
                y = b.op("Mul", self.columns(node, 0, span), self.columns(node, 1, span))
        return y if dtype == self.dtype(reader) else b.cast(y, self.dtype(reader))

    def activate(self, node: n.Activation, x: str) -> str:
        if node.kind == "silu":
            return self.b.op("Mul", x, self.b.op("Sigmoid", x))
        return self.b.op(ACTIVATIONS[node.kind], x)

    def product(self, x: str, stored: Quantized | Tensor, dtype: torch.dtype) -> str:
        b = self.b
        if isinstance(stored, Tensor):
            pieces = (stored[span].T.to(dtype) for span in matrix.spans(*stored.shape))
            return b.concat([b.op("MatMul", x, piece) for piece in pieces], 2)
        return b.concat([self.multiply(x, piece) for piece in matrix.store(b, stored, dtype)], 2)

    def multiply(self, x: str, piece: matrix.Packed | matrix.Floats) -> str:
        if self.slow and isinstance(piece, matrix.Packed):
            return widen.multiply_either_way(self.b, self.slow, x, piece)
        return matrix.multiply(self.b, x, piece)

    def alike(self, one: n.Node, other: n.Node) -> bool:
        """Whether two nodes work on the same tokens in the same precision, and so can be fused."""
        return all((one.name in names) == (other.name in names) for names in (self.tail, self.half))

    def add(self, node: n.Add, x: str, y: str) -> str:
        for reader in self.graph.readers(node.name):
            plain = isinstance(reader, n.Norm) and not reader.centred and len(reader.shape) == 1
            if isinstance(reader, n.Norm) and plain and self.alike(reader, node):
                normed, total = self.b.name("SkipNorm"), self.b.name("Add")
                self.b.node(
                    "SkipSimplifiedLayerNormalization",
                    [x, y, self.gain(reader)],
                    [normed, "", "", total],
                    epsilon=reader.eps,
                )
                self.put(reader, self.biased(reader, normed))
                return total
        return self.b.op("Add", x, y)

    def norm(self, node: n.Norm, x: str) -> str:
        op = "LayerNormalization" if node.centred else "SimplifiedLayerNormalization"
        if len(node.shape) > 1:
            x = self.b.op("Reshape", x, [0, 0, *node.shape])
        y = self.b.op(op, x, self.gain(node), axis=-1, epsilon=node.eps, stash_type=1)
        return self.b.op("Reshape", y, [0, 0, math.prod(node.shape)]) if len(node.shape) > 1 else y

    def gain(self, node: n.Norm) -> Tensor:
        return (self.weights.tensor(node.weight).float() + node.offset).to(self.dtype(node))

    def biased(self, node: n.Linear | n.Norm, y: str) -> str:
        if not node.bias:
            return y
        bias = self.weights.tensor(node.bias).to(self.dtype(node))
        return self.b.op("Add", y, bias.repeat(math.prod(node.shape[:-1])))
