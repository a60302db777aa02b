"""An encoder's operations as ONNX nodes. Texts may be padded on either side."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor, nn

from edgeproof.encoders.ops import BEFORE_LAST, BLOCKED, Attention, Norm, Ops, Reach, Relative, Rope
from edgeproof.formats.encoder_interface import EncoderExport
from edgeproof.formats.onnx.encoder.products import Products, in_floats
from edgeproof.formats.onnx.writing import matrix, tables
from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, round_to

OPERATORS = {"gelu": "Gelu", "relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid"}
LARGE = 2**16
"""In a quantised file, a table of positions or a head's matrix of this size is stored in 8 bits."""
ONE = torch.tensor(1.0)


class EncoderGraph(Ops[str]):
    def __init__(self, b: Builder, export: EncoderExport) -> None:
        self.b = b
        self.export = export
        self.ids = b.input("input_ids", torch.int64, "batch_size", "sequence_length")
        self.mask = b.input("attention_mask", torch.int64, "batch_size", "sequence_length")
        self.products = Products(b)
        # Each of these is made once, however many layers share it.
        self._product = cache(self._new_product)
        self._angles = cache(self._new_angles)
        self._bias = cache(self._new_bias)

    def tokens(self, table: nn.Embedding) -> str:
        b = self.b
        ids = self.ids
        closing = self.export.program.reader.closing
        if closing is not None:  # Transformers.js cuts a long text after it has added that token.
            ids = b.op(
                "Where", b.op("Equal", self._places, self.export.encoding.limit - 1), closing, ids
            )
        return tables.look_up(b, ids, self.export.matrix(table), torch.float32)

    def by_position(self, rows: Tensor) -> str:
        return self.b.op("Gather", self._floats(rows), self._positions)

    def by_type(self, rows: Tensor) -> str:
        types = self.b.input("token_type_ids", torch.int64, "batch_size", "sequence_length")
        return self.b.op("Gather", rows, types)

    def constant(self, values: Tensor) -> str:
        return self.b.value(values)

    def add(self, x: str, y: str) -> str:
        """An Add would be fused with the next norm, into an operator that is far slower."""
        return self.b.op("Sum", x, y)

    def mul(self, x: str, y: str) -> str:
        return self.b.op("Mul", x, y)

    def project(self, x: str, *layers: nn.Linear) -> list[str]:
        self.b.scope = self.export.network.matrices[layers[0]].name
        gain = self.export.gain(layers[0])
        return self._product(layers)(x if gain is None else self.b.op("Mul", x, gain))

    def dense(self, x: str, layer: nn.Linear) -> str:
        y = self.b.op("MatMul", x, self.b.op("Transpose", self._floats(layer.weight)))
        return y if layer.bias is None else self.b.op("Add", y, layer.bias)

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        if len(sizes) == 1:
            return [x]
        parts = [self.b.name("Split") for _ in sizes]
        self.b.node("Split", [x, list(sizes)], parts, axis=-1)
        return parts

    def norm(self, x: str, norm: Norm) -> str:
        if not norm.centred:
            return self.b.op("SimplifiedLayerNormalization", x, norm.gain, epsilon=norm.eps)
        bias = [] if norm.bias is None else [norm.bias]
        return self.b.op("LayerNormalization", x, norm.gain, *bias, epsilon=norm.eps)

    def activation(self, x: str, kind: str) -> str:
        if kind == "silu":
            return self.mul(x, self.b.op("Sigmoid", x))
        return self.b.op("FastGelu" if kind == "gelu_tanh" else OPERATORS[kind], x)

    def attend(
        self, q: str, k: str, v: str, attention: Attention, relative: Relative[str] | None = None
    ) -> str:
        b = self.b
        if attention.rope or attention.key_heads != attention.heads:
            q, k, v = self._prepared(q, k, v, attention)
        bias = self._bias(attention.reach, attention.by_distance)
        if relative:
            bias = self._relative(q, k, attention, relative)
        settings = {"num_heads": attention.heads, "scale": attention.scale}
        inputs = (q, k, v, "", self._padding, bias)

        def masked() -> list[str]:
            return [b.op("MultiHeadAttention", *inputs, mask_filter_value=BLOCKED, **settings)]

        def unmasked() -> list[str]:
            return [b.op("MultiHeadAttention", q, k, v, **settings)]

        if bias or not self.export.network.scheme.one_range:
            return masked()[0]
        y = b.name("If")
        b.choose(self._has_no_padding, unmasked, masked, [y], torch.float32)
        return y

    def pool(self, x: str, modes: Sequence[str]) -> str:
        self.b.scope = "pooling"
        return self.b.concat([self._pooled(x, mode) for mode in modes], -1)

    def _new_product(self, layers: tuple[nn.Linear, ...]) -> Callable[[str], list[str]]:
        stored = [self.export.matrix(layer) for layer in layers]
        integers = [each for each in stored if isinstance(each, Quantized)]
        if not self.export.network.scheme.one_range or len(integers) < len(layers):
            products = list(map(self._product_of, stored, layers))
            return lambda x: [product(x) for product in products]
        sizes = [layer.out_features for layer in layers]
        biases: list[Tensor] = [
            torch.zeros(each.out_features) if each.bias is None else each.bias for each in layers
        ]
        multiply = self.products.by(integers, torch.cat(biases))
        return lambda x: self.split(multiply(x), sizes)

    def _product_of(self, stored: Quantized | Tensor, layer: nn.Linear) -> Callable[[str], str]:
        b = self.b
        parts: list[Callable[[str], str]]
        if isinstance(stored, Tensor):
            weight = b.value(stored.T)
            parts = [lambda x: b.op("MatMul", x, weight)]
        else:
            pieces = matrix.store(b, stored, torch.float32)
            parts = [partial(matrix.multiply, b, piece=piece) for piece in pieces]
        bias = None if layer.bias is None else b.value(layer.bias)

        def multiply(x: str) -> str:
            y = b.concat([part(x) for part in parts], -1)
            return b.op("Add", y, bias) if bias else y

        return multiply

    def _floats(self, values: Tensor) -> str:
        if not self.export.recipe.quantized or values.numel() < LARGE:
            return self.b.value(values)
        return in_floats(self.b, round_to(values, Layout(bits=8)))

    @cached_property
    def _places(self) -> str:
        """[tokens]: 0, 1, 2 and so on."""
        length = self.b.op("Gather", self.b.op("Shape", self.ids), 1)
        return self.b.op("Range", 0, length, 1)

    @cached_property
    def _distances(self) -> str:
        """[tokens, tokens]: a key's place less a query's."""
        return self.b.op("Sub", self._places, self.b.op("Unsqueeze", self._places, [1]))

    @cached_property
    def _positions(self) -> str:
        """[texts, tokens]. Padding has that of the token beside it."""
        return self.b.op("Max", self.b.op("Sub", self.b.op("CumSum", self.mask, 1), 1), 0)

    @cached_property
    def _padding(self) -> str:
        return self.b.cast(self.mask, torch.int32)

    @cached_property
    def _has_no_padding(self) -> str:
        """Only without a mask does a CPU take the flash kernel, which is faster on long texts."""
        return self.b.cast(self.b.op("ReduceMin", self.mask, keepdims=0), torch.bool)

    def _by_distance(self, table: Tensor) -> str:
        return self.b.op("Gather", table, self.b.op("Add", self._distances, len(table) // 2))

    def _new_bias(self, reach: Reach, by_distance: Tensor | None) -> str:
        """[1, 1 or heads, tokens, tokens], or no input."""
        b = self.b
        if by_distance is not None:
            return b.op(
                "Unsqueeze", b.op("Transpose", self._by_distance(by_distance), perm=[2, 0, 1]), [0]
            )
        if reach == Reach():
            return ""
        limit = self.export.encoding.limit
        too_early = b.op(
            "Less", self._distances, -(limit if reach.behind is None else reach.behind)
        )
        too_late = b.op("Greater", self._distances, limit if reach.ahead is None else reach.ahead)
        blocked = b.op("Or", too_early, too_late)
        return b.op("Unsqueeze", b.op("Where", blocked, BLOCKED * ONE, 0 * ONE), [0, 1])

    def _new_angles(self, rope: Rope) -> tuple[str, str]:
        """Their cosines and sines, [texts, tokens, 1, head size / 2]."""
        b = self.b
        positions = b.op("Unsqueeze", b.cast(self._positions, torch.float32), [2, 3])
        angles = b.op("Mul", positions, rope.frequencies)
        factor = rope.factor * ONE
        return b.op("Mul", b.op("Cos", angles), factor), b.op("Mul", b.op("Sin", angles), factor)

    def _prepared(self, q: str, k: str, v: str, attention: Attention) -> tuple[str, str, str]:
        """Normed and turned, with a key and a value for each query's head."""
        b = self.b
        q, k, v = (b.op("Reshape", x, [0, 0, -1, attention.size]) for x in (q, k, v))
        if attention.norms:
            q, k = map(self.norm, (q, k), attention.norms)
        if attention.rope:
            q, k = (self._turned(x, attention.size, attention.rope) for x in (q, k))
        if attention.key_heads != attention.heads:
            owners = torch.arange(attention.heads) // (attention.heads // attention.key_heads)
            k, v = (b.op("Gather", x, owners, axis=2) for x in (k, v))
        q, k, v = (b.op("Reshape", x, [0, 0, -1]) for x in (q, k, v))
        return q, k, v

    def _turned(self, x: str, size: int, rope: Rope) -> str:
        b = self.b
        cos, sin = self._angles(rope)
        first, second = self.split(x, [size // 2] * 2)
        halves = [
            b.op("Sub", self.mul(first, cos), self.mul(second, sin)),
            b.op("Add", self.mul(second, cos), self.mul(first, sin)),
        ]
        return b.concat(halves, -1)

    def _relative(self, q: str, k: str, attention: Attention, relative: Relative[str]) -> str:
        b = self.b

        def scores(rows: str, columns: str) -> str:
            by_head = [b.op("Reshape", x, [0, 0, -1, attention.size]) for x in (rows, columns)]
            left = b.op("Transpose", by_head[0], perm=[0, 2, 1, 3])
            return b.op("MatMul", left, b.op("Transpose", by_head[1], perm=[0, 2, 3, 1]))

        shape = b.concat([b.op("Shape", self.ids, end=1), b.value([attention.heads, 1, 1])], 0)
        index = b.op("Expand", self._by_distance(relative.buckets), shape)
        to_positions = b.op("GatherElements", scores(q, relative.keys), index, axis=3)
        from_positions = b.op("GatherElements", scores(relative.queries, k), index, axis=2)
        return b.op("Mul", b.op("Add", to_positions, from_positions), attention.scale * ONE)

    def _pooled(self, x: str, mode: str) -> str:
        b = self.b
        mask = b.op("Unsqueeze", b.cast(self.mask, torch.float32), [1])  # [texts, 1, tokens]
        if mode == "max":
            blocked = b.op(
                "Mul", b.op("Sub", ONE, b.op("Transpose", mask, perm=[0, 2, 1])), BLOCKED * ONE
            )
            return b.op("ReduceMax", b.op("Add", x, blocked), [1])
        counts = b.op("CumSum", mask, 2)
        length = b.op("ReduceSum", mask, [2])
        weights = b.op("Mul", mask, counts) if mode == "weightedmean" else mask
        if mode in ("cls", "lasttoken", BEFORE_LAST):
            chosen = b.value(ONE) if mode == "cls" else length
            if mode == BEFORE_LAST:
                chosen = b.op("Max", b.op("Sub", length, ONE), ONE)
            weights = b.op("Mul", mask, b.cast(b.op("Equal", counts, chosen), torch.float32))
        total = b.op("ReduceSum", weights, [2])
        divisor = b.op("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total
        return b.op("Div", b.op("MatMul", weights, x), divisor)
