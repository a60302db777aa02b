"""Rotary embeddings and fused attention over a growing cache, for left-padded batches too."""

import math

import torch

from edgeproof.formats.onnx.builder import BUFFER_VALUES, Builder
from edgeproof.formats.onnx.plain import MASKED, Plain
from edgeproof.graph import nodes as n

LIVE_SCORES = 4
"""Plain operators hold several copies of a chunk's scores."""
TURN = 6.28125
"""The leading bits of 2π, whose multiples are exact in fp32."""


class Sequence:
    """What the layers of one step share.

    Padding counts as positions and is hidden by a bias. Rotary embeddings and windows depend only
    on distances, so every row comes out as it would alone.

    Where the context allows more scores than fit in a WebGPU buffer, each attention is an If that
    takes such a step in chunks.
    """

    def __init__(self, b: Builder, graph: n.Graph, tokens: str, mask: str, context: int) -> None:
        self.b, self.graph = b, graph
        padding = b.op("Sub", torch.tensor(1.0), b.cast(mask, torch.float32))
        self.padding = b.op("Unsqueeze", padding, [1, 2])
        batch, self.new = b.op("Shape", tokens, end=1), b.op("Shape", tokens, start=1)
        total = b.op("Squeeze", b.op("Shape", mask, start=1))
        self.total = b.cast(total, torch.int32)
        self.last = b.op("Expand", b.cast(b.op("Sub", total, 1), torch.int32), batch)
        steps = b.op("Range", 0, b.op("Squeeze", self.new), 1)
        self.rows = b.op("Expand", steps, b.op("Shape", tokens))
        self.queries = b.op("Add", steps, b.op("Sub", total, self.new))
        self.positions = b.op("Unsqueeze", b.cast(self.queries, torch.float32), [1])
        self.tables: dict[tuple[int, torch.dtype], list[str]] = {}
        self.biases: dict[torch.dtype, str] = {}
        self.masks: dict[tuple[int | None, float | None, torch.dtype], str] = {}
        self.long: str | None = None
        heads = max(node.shape[0] for node in graph.attentions)
        if heads * context**2 > BUFFER_VALUES:
            fit = b.op("Div", BUFFER_VALUES // heads, b.op("Size", mask))  # Queries, that is.
            self.long = b.op("Greater", self.new, fit)
            self.chunk = b.op("Max", b.op("Div", fit, LIVE_SCORES), 1)
        # A long step uses no shared bias or mask, which might not fit either.
        self.whole = b.op("Where", self.long, [1], self.new) if self.long else self.new

    def rope(self, node: n.Rope, x: str, dtype: torch.dtype) -> str:
        rotation, key = self.graph.rotations[node.rotation], (node.rotation, dtype)
        if key not in self.tables:
            self.tables[key] = self._table(rotation, dtype)
        interleaved = int(rotation.interleaved)
        return self.b.op(
            "RotaryEmbedding", x, self.rows, *self.tables[key], interleaved=interleaved
        )

    def attend(self, node: n.Attention, q: str, k: str, v: str, dtype: torch.dtype) -> str:
        b, layer = self.b, self.graph.attentions.index(node)
        heads, size = self.graph.input_shape(node, 1)
        past, present = [], []
        for kind in ("key", "value"):
            before = ("batch_size", heads, "past_sequence_length", size)
            after = ("batch_size", heads, "total_sequence_length", size)
            past.append(b.input(f"past_key_values.{layer}.{kind}", dtype, *before))
            present.append(b.output(f"present.{layer}.{kind}", dtype, *after))
        plain = Plain(b, node, heads, dtype)
        # On WebGPU, GroupQueryAttention ignores `softcap` without a word.
        hiding = self._mask(plain) if node.cap else self._bias(dtype)

        def extend(names: list[str]) -> list[str]:
            for before, x, after in zip(past, (k, v), names, strict=True):
                b.node("Concat", [before, plain.split_heads(x)], [after], axis=2)
            return names

        def whole(names: list[str]) -> list[str]:
            if not node.cap:
                return [self._fused(plain, [q, k, v, *past], hiding, names), *names]
            keys, values = extend(names)
            return [plain.attend(plain.split_heads(q), keys, values, hiding), keys, values]

        def in_chunks(names: list[str]) -> list[str]:
            keys, values = extend(names)
            y = plain.attend_in_chunks(plain.split_heads(q), keys, values, self.padding, self.chunk)
            return [y, keys, values]

        if not self.long:
            return whole(present)[0]
        y, names = b.name("If"), [b.name("cache") for _ in range(4)]
        ways = (lambda: in_chunks(names[:2]), lambda: whole(names[2:]))
        b.choose(self.long, *ways, [y, *present], dtype)
        return y

    def _fused(self, plain: Plain, inputs: list[str], bias: str, present: list[str]) -> str:
        # A sink that takes no weight changes nothing, but keeps WebGPU off its flash kernel, which
        # gets a prompt wrong where subgroups have four threads, as on the software adapter.
        node, y = plain.node, self.b.name("GroupQueryAttention")
        sinks = torch.full(node.shape[:1], MASKED[plain.dtype], dtype=plain.dtype)
        self.b.node(
            "GroupQueryAttention",
            [*inputs, self.last, self.total, "", "", "", bias, sinks],
            [y, *present],
            num_heads=node.shape[0],
            kv_num_heads=plain.groups,
            scale=node.scale,
            local_window_size=node.window or -1,
            smooth_softmax=1,
        )
        return y

    def _table(self, rotation: n.Rotation, dtype: torch.dtype) -> list[str]:
        """Cosines and sines of this step's positions only, [tokens, head size / 2]."""
        b = self.b
        angles = b.op("Mul", self.positions, torch.tensor(rotation.frequencies))
        # WebGPU promises accurate results only between -π and π.
        turns = b.op(
            "Floor", b.op("Add", b.op("Div", angles, torch.tensor(math.tau)), torch.tensor(0.5))
        )
        for part in (TURN, math.tau - TURN):
            angles = b.op("Sub", angles, b.op("Mul", turns, torch.tensor(part)))
        amplitude = torch.tensor(rotation.amplitude)
        return [b.cast(b.op("Mul", b.op(op, angles), amplitude), dtype) for op in ("Cos", "Sin")]

    def _bias(self, dtype: torch.dtype) -> str:
        """For padding: [batch, 1, new tokens, all tokens]."""
        b = self.b
        if dtype not in self.biases:
            bias = b.cast(b.op("Mul", self.padding, torch.tensor(MASKED[dtype])), dtype)
            self.biases[dtype] = b.op(
                "Expand", bias, b.op("Concat", [1, 1], self.whole, [1], axis=0)
            )
        return self.biases[dtype]

    def _mask(self, plain: Plain) -> str:
        b, key = self.b, (plain.node.window, plain.node.cap, plain.dtype)
        if key not in self.masks:
            queries = b.op("Slice", self.queries, [0], self.whole)
            keys = b.op("Range", 0, b.cast(self.total, torch.int64), 1)
            self.masks[key] = plain.mask(queries, keys, self.padding)
        return self.masks[key]
