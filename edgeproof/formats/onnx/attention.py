"""Rotary embeddings and fused attention over a growing cache, for left-padded batches too."""

import math

import torch

from edgeproof.formats.onnx.builder import Builder
from edgeproof.graph import nodes as n

MASKED = {torch.float32: -1e30, torch.float16: -30_000.0}
NEGLIGIBLE = 64
"""A score this far below another takes no weight."""
SWAP = [0, 2, 1, 3]
TURN = 6.28125
"""The leading bits of 2π, whose multiples are exact in fp32."""


class Sequence:
    """What the layers of one step share.

    Padding counts as positions and is hidden by a bias. Rotary embeddings and windows depend only
    on distances, so every row comes out as it would alone.
    """

    def __init__(self, b: Builder, graph: n.Graph, tokens: str, mask: str) -> None:
        self.b, self.graph = b, graph
        padding = b.op("Sub", torch.tensor(1.0), b.cast(mask, torch.float32))
        self.padding = b.op("Unsqueeze", padding, [1, 2])
        batch, self.new = b.op("Shape", tokens, end=1), b.op("Shape", tokens, start=1)
        total = b.op("Squeeze", b.op("Shape", mask, start=1))
        self.total = b.cast(total, torch.int32)
        self.last = b.op("Expand", b.cast(b.op("Sub", total, 1), torch.int32), batch)
        steps = b.op("Range", 0, b.op("Squeeze", self.new), 1)
        self.rows = b.op("Expand", steps, b.op("Shape", tokens))
        positions = b.op("Add", steps, b.op("Sub", total, self.new))
        self.positions = b.op("Unsqueeze", b.cast(positions, torch.float32), [1])
        self.tables: dict[tuple[int, torch.dtype], list[str]] = {}
        self.biases: dict[torch.dtype, str] = {}
        self.masks: dict[tuple[int | None, float, torch.dtype], str] = {}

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
        if node.cap:
            return self._capped(node, node.cap, [q, k, v], past, present, dtype)
        if dtype not in self.biases:
            self.biases[dtype] = self._bias(dtype)
        # A sink that takes no weight changes nothing, but keeps WebGPU off its flash kernel, which
        # gets a prompt wrong on the software adapter, whose subgroups have four threads.
        sinks = torch.full(node.shape[:1], MASKED[dtype], dtype=dtype)
        y = b.name("GroupQueryAttention")
        b.node(
            "GroupQueryAttention",
            [q, k, v, *past, self.last, self.total, "", "", "", self.biases[dtype], sinks],
            [y, *present],
            num_heads=node.shape[0],
            kv_num_heads=heads,
            scale=node.scale,
            local_window_size=node.window or -1,
            smooth_softmax=1,
        )
        return y

    def _capped(
        self,
        node: n.Attention,
        cap: float,
        qkv: list[str],
        past: list[str],
        present: list[str],
        dtype: torch.dtype,
    ) -> str:
        """In plain operators: on WebGPU, GroupQueryAttention ignores `softcap` without a word."""
        b, (heads, size) = self.b, node.shape
        groups = self.graph.input_shape(node, 1)[0]
        q, *new = (b.op("Transpose", b.op("Reshape", x, [0, 0, -1, size]), perm=SWAP) for x in qkv)
        for before, x, after in zip(past, new, present, strict=True):
            b.node("Concat", [before, x], [after], axis=2)
        keys, values = present
        # The heads that share a key head are its rows: [batch, groups, shared * new, all].
        q = b.op("Reshape", q, [0, groups, -1, size])
        q = b.op("Mul", q, torch.tensor(node.scale / cap, dtype=dtype))
        scores = b.op("Tanh", b.op("MatMul", q, b.op("Transpose", keys, perm=[0, 1, 3, 2])))
        scores = b.op("Mul", scores, torch.tensor(cap, dtype=dtype))
        key = (node.window, cap, dtype)
        if key not in self.masks:
            self.masks[key] = b.cast(self._mask(node.window, -2 * cap - NEGLIGIBLE), dtype)
        scores = b.op("Add", b.op("Reshape", scores, [0, heads, -1, 0]), self.masks[key])
        shares = b.op("Reshape", b.op("Softmax", scores), [0, groups, -1, 0])
        y = b.op("Reshape", b.op("MatMul", shares, values), [0, heads, -1, size])
        return b.op("Reshape", b.op("Transpose", y, perm=SWAP), [0, 0, heads * size])

    def _mask(self, window: int | None, masked: float) -> str:
        """For padding, the future and what lies beyond the window: [batch, 1, new, all]."""
        b, zero = self.b, torch.tensor(0.0)
        keys = b.op("Range", zero, b.cast(self.total, torch.float32), torch.tensor(1.0))
        distance = b.op("Sub", self.positions, keys)
        outside = b.op("Less", distance, zero)
        if window:
            beyond = b.op("Greater", distance, torch.tensor(window - 0.5))
            outside = b.op("Or", outside, beyond)
        hidden = b.op("Add", b.cast(outside, torch.float32), self.padding)
        return b.op("Mul", hidden, torch.tensor(masked))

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
        """[batch, 1, new tokens, all tokens]."""
        b = self.b
        bias = b.cast(b.op("Mul", self.padding, torch.tensor(MASKED[dtype])), dtype)
        return b.op("Expand", bias, b.op("Concat", [1, 1], self.new, [1], axis=0))
