"""Rotary embeddings and fused attention over a growing cache, for left-padded batches too."""

import math

import torch

from edgeproof.formats.onnx.builder import Builder
from edgeproof.graph import nodes as n

MASKED = {torch.float32: -1e30, torch.float16: -30_000.0}
TURN = 6.28125
"""The leading bits of 2π, whose multiples are exact in fp32."""


class Sequence:
    """What the layers of one step share.

    Padding counts as positions and is hidden by a bias. Rotary embeddings and windows depend only
    on distances, so every row comes out as it would alone.
    """

    def __init__(self, b: Builder, graph: n.Graph, tokens: str, mask: str) -> None:
        self.b, self.graph, self.mask = b, graph, mask
        self.batch, self.new = b.op("Shape", tokens, end=1), b.op("Shape", tokens, start=1)
        total = b.op("Squeeze", b.op("Shape", mask, start=1))
        self.total = b.cast(total, torch.int32)
        self.last = b.op("Expand", b.cast(b.op("Sub", total, 1), torch.int32), self.batch)
        steps = b.op("Range", 0, b.op("Squeeze", self.new), 1)
        self.rows = b.op("Expand", steps, b.op("Shape", tokens))
        positions = b.op("Add", steps, b.op("Sub", total, self.new))
        self.positions = b.op("Unsqueeze", b.cast(positions, torch.float32), [1])
        self.tables: dict[tuple[int, torch.dtype], list[str]] = {}
        self.biases: dict[torch.dtype, str] = {}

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
        if dtype not in self.biases:
            self.biases[dtype] = self._bias(dtype)
        y = b.name("GroupQueryAttention")
        b.node(
            "GroupQueryAttention",
            [q, k, v, *past, self.last, self.total, "", "", "", self.biases[dtype]],
            [y, *present],
            num_heads=node.shape[0],
            kv_num_heads=heads,
            scale=node.scale,
            local_window_size=node.window or -1,
            softcap=node.cap or 0.0,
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
        """[batch, 1, new tokens, all tokens]."""
        b = self.b
        padding = b.op("Sub", torch.tensor(1.0), b.cast(self.mask, torch.float32))
        bias = b.cast(b.op("Mul", padding, torch.tensor(MASKED[dtype])), dtype)
        shape = b.op("Concat", [1, 1], self.new, [1], axis=0)
        return b.op("Expand", b.op("Unsqueeze", bias, [1, 2]), shape)
