"""Translate a graph into ONNX. Every value is [batch, tokens, features], with heads flattened."""

import math
from collections.abc import Collection
from functools import partial, reduce

import torch
from torch import Tensor

from edgeproof.formats.onnx.writing import elementwise, matrix, recurrent, tables, wasm, wide
from edgeproof.formats.onnx.writing.attention import Sequence
from edgeproof.formats.onnx.writing.builder import BUFFER_VALUES, END, Builder
from edgeproof.formats.onnx.writing.state import State
from edgeproof.graph import nodes as n
from edgeproof.quantize.rounding import Quantized, concatenate
from edgeproof.quantize.store import EMBEDDING, Weights

PLACED = n.Attention | n.Rope | n.ScaleByPosition
"""The nodes that can be in the tail and need their tokens' positions."""


def tail_start(graph: n.Graph) -> int:
    """From this node on nothing adds to a state, so only the wanted tokens need computing."""
    owners = {graph.cache_owner(node) for node in graph.attentions}
    last = [node for node in graph.mixers if node in owners or node not in graph.attentions][-1]
    return graph.nodes.index(last) + 1


class Decoder:
    def __init__(
        self,
        b: Builder,
        graph: n.Graph,
        weights: Weights,
        half: Collection[str],
        context: int,
    ) -> None:
        """The nodes named in `half` compute in fp16."""
        self.b = b
        self.graph = graph
        self.weights = weights
        self.half = half
        self.tokens = b.input("input_ids", torch.int64, "batch_size", "sequence_length")
        mask = b.input("attention_mask", torch.int64, "batch_size", "total_sequence_length")
        self.keep = b.input("num_logits_to_keep", torch.int64)
        self.mask = mask
        self.context = context
        self.outliers = weights.head_columns()
        head = self.stored(graph.head)
        switched = isinstance(head, Quantized) and not half and wasm.fits(graph)
        self.state = State(b, graph, switched)
        self.sequence = Sequence(self.state, self.tokens, mask, context)
        self.tail_start = tail_start(graph)
        self.tail = {node.name for node in graph.nodes[self.tail_start :]}
        self.widest = BUFFER_VALUES // context
        self.mlps = wide.wide_mlps(graph, self.tail_start, self.widest)
        self.inner = set[n.Node]().union(*self.mlps.values())
        self.values: dict[str, dict[torch.dtype, str]] = {}
        b.scope = graph.head.name
        self.head = matrix.store(b, head, self.dtype(graph.head))

    def build(self) -> None:
        b = self.b
        graph = self.graph
        for index, node in enumerate(graph.nodes):
            b.scope = node.name
            if index == self.tail_start:
                self.drop_unwanted_tokens(graph.live_at(index))
            # It may have been fused into an earlier node, or be left to a later one.
            if node.name not in self.values and node not in self.inner:
                self.put(node, self.translate(node))
        self.state.close()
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
        self.tokens = self.b.op("Slice", self.tokens, start, [END], [1])
        if any(isinstance(self.graph.by_name[name], PLACED) for name in self.tail):
            self.sequence = Sequence(self.state, self.tokens, self.mask, self.context)

    def translate(self, node: n.Node) -> str:
        b = self.b
        sequence = self.sequence
        dtype = self.dtype(node)
        if isinstance(node, n.Embed | n.EmbedPosition):
            return b.cast(self.embed(node), dtype)
        if isinstance(node, n.Linear) and node in self.mlps:
            return self.wide_mlp(node)
        if isinstance(node, n.Attention) and self.graph.cache_owner(node) is not node:
            return sequence.attend_to_shared(node, self.get(node.inputs[0], dtype), dtype)
        x, *_ = inputs = [self.get(name, dtype) for name in node.inputs]
        match node:
            case n.Linear():
                return self.linear(node, x)
            case n.Norm():
                return self.biased(node, self.norm(node, x))
            case n.Rope():
                return sequence.rope(node, x, dtype)
            case n.ScaleByPosition():
                return b.op("Mul", x, sequence.factors(node, dtype))
            case n.Attention():
                return sequence.attend(node, x, inputs[1], inputs[2], dtype)
            case n.Convolve():
                weight = self.weights.tensor(node.weight)
                return self.biased(node, recurrent.convolve(sequence, node, x, weight))
            case n.DeltaRule():
                return recurrent.delta_rule(sequence, node, inputs)
            case n.Add() if norm := self.norm_after(node):
                return self.add_and_norm(norm, x, inputs[1])
            case _:
                return elementwise.translate(b, self.graph, node, inputs, dtype)

    def embed(self, node: n.Embed | n.EmbedPosition) -> str:
        b = self.b
        graph = self.graph
        ids = self.tokens
        dtype = self.dtype(node)
        if isinstance(node, n.EmbedPosition):
            rows = self.weights.tensor(node.weight)[node.offset :]
            return tables.look_up(b, self.sequence.counted, rows, dtype)
        if node is graph.embedding and graph.tied:
            return tables.in_head(b, ids, self.head)
        if node.rows < graph.vocabulary:
            ids = b.op("Where", b.op("Less", ids, node.rows), ids, 0)
        stored = self.weights.matrix(EMBEDDING if node is graph.embedding else node.name)
        return tables.look_up(b, ids, stored or self.weights.tensor(node.weight), dtype)

    def linear(self, node: n.Linear, x: str) -> str:
        """Quantised layers that read one value, such as q, k and v, are multiplied as one."""
        b = self.b
        dtype = self.dtype(node)
        if node is self.graph.head:
            return self.biased(node, self.logits(node, x))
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
        parts = [self.product(x, concatenate(group.values()), dtype)]
        if len(group) > 1:
            whole = parts[0]
            parts = [b.name("Split") for _ in group]
            b.node("Split", [whole, [reader.shape[0] for reader in group]], parts, axis=2)
        for reader, part in zip(group, parts, strict=True):
            self.put(reader, self.biased(reader, part))
        return self.get(node.name, dtype)

    def logits(self, head: n.Linear, x: str) -> str:
        b = self.b
        dtype = self.dtype(head)
        if not self.outliers:
            return self.multiply_all(x, self.head)
        mask = torch.ones(self.graph.input_shape(head), dtype=dtype)
        mask[self.outliers] = 0
        y = self.multiply_all(b.op("Mul", x, mask), self.head)
        columns = self.weights.source(head.weight)[:, self.outliers].T.to(dtype)
        return b.op("Add", y, b.op("MatMul", b.op("Gather", x, self.outliers, axis=2), columns))

    def wide_mlp(self, last: n.Linear) -> str:
        """A run of its inner columns at a time."""
        stored = self.stored(last)
        dtype = self.dtype(last)
        group = 1 if isinstance(stored, Tensor) else stored.group
        products = (
            self.product(self.columns(last, 0, span), matrix.columns(stored, span), dtype)
            for span in wide.spans(self.graph.input_shape(last)[0], self.widest, group)
        )
        return self.biased(last, reduce(partial(self.b.op, "Add"), products))

    def columns(self, reader: n.Node, index: int, span: slice) -> str:
        """Some columns of an input that lies inside a wide MLP."""
        b = self.b
        node = self.graph.by_name[reader.inputs[index]]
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
                y = elementwise.activate(b, node, self.columns(node, 0, span))
            case _:
                y = b.op("Mul", self.columns(node, 0, span), self.columns(node, 1, span))
        return y if dtype == self.dtype(reader) else b.cast(y, self.dtype(reader))

    def product(self, x: str, stored: Quantized | Tensor, dtype: torch.dtype) -> str:
        b = self.b
        if isinstance(stored, Tensor):
            pieces = (stored[span].T.to(dtype) for span in matrix.spans(*stored.shape))
            return b.concat([b.op("MatMul", x, piece) for piece in pieces], 2)
        return self.multiply_all(x, matrix.store(b, stored, dtype))

    def multiply_all(self, x: str, pieces: list[matrix.Packed | matrix.Floats]) -> str:
        return self.b.concat([self.multiply(x, piece) for piece in pieces], 2)

    def multiply(self, x: str, piece: matrix.Packed | matrix.Floats) -> str:
        if self.state.switch and isinstance(piece, matrix.Packed):
            return self.state.switch.multiply(x, piece, self.tokens)
        return matrix.multiply(self.b, x, piece)

    def alike(self, one: n.Node, other: n.Node) -> bool:
        """Whether two nodes work on the same tokens in the same precision, and so can be fused."""
        return all((one.name in names) == (other.name in names) for names in (self.tail, self.half))

    def norm_after(self, node: n.Add) -> n.Norm | None:
        """One that the sum can be fused with."""
        if not self.graph.input_shape(node) == self.graph.input_shape(node, 1) == node.shape[:1]:
            return None
        norms = (each for each in self.graph.readers(node.name) if isinstance(each, n.Norm))
        return next((each for each in norms if not each.centred and self.alike(each, node)), None)

    def add_and_norm(self, norm: n.Norm, x: str, y: str) -> str:
        normed = self.b.name("SkipNorm")
        total = self.b.name("Add")
        self.b.node(
            "SkipSimplifiedLayerNormalization",
            [x, y, self.gain(norm)],
            [normed, "", "", total],
            epsilon=norm.eps,
        )
        self.put(norm, self.biased(norm, normed))
        return total

    def norm(self, node: n.Norm, x: str) -> str:
        op = "LayerNormalization" if node.centred else "SimplifiedLayerNormalization"
        x = elementwise.split(self.b, x, node.shape)
        y = self.b.op(op, x, self.gain(node), axis=-1, epsilon=node.eps, stash_type=1)
        return elementwise.flatten(self.b, y, node.shape)

    def gain(self, node: n.Norm) -> Tensor:
        weight = self.weights.tensor(node.weight) if node.weight else torch.zeros(node.shape[-1])
        return (weight.float() + node.offset).to(self.dtype(node))

    def biased(self, node: n.Linear | n.Norm | n.Convolve, y: str) -> str:
        if not node.bias:
            return y
        bias = self.weights.tensor(node.bias).to(self.dtype(node))
        return self.b.op("Add", y, bias.repeat(math.prod(node.shape[:-1])))
