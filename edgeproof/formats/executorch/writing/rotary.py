"""Rotary embeddings: the tables for some positions, and how XNNPACK turns heads by them."""

import torch
import torch.nn.functional as F

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.graph.nodes import Rotation

SMALL_HEAD = 128
"""Up to this size, one product pairs a head's elements faster than slices do."""


class Rotary:
    def __init__(self, m: Assembler, rotation: Rotation, positions: Value, count: Value) -> None:
        self.m = m
        self.rotation = rotation
        self.positions = positions
        self.count = count
        self.tables: dict[tuple[int, int], list[Value]] = {}

    def turn(self, x: Subgraph, a: int) -> int:
        heads, size = x.shape(a)[2:]
        half = len(self.rotation.frequencies)
        if self.rotation.interleaved or size <= SMALL_HEAD:
            own = torch.arange(2 * half)
            others = own ^ 1 if self.rotation.interleaved else own.roll(half)
            partners = x.linear(a, F.pad(torch.eye(size)[others], (0, 0, 0, size - 2 * half)))
        else:
            parts = ((half, half), (0, half), (2 * half, size - 2 * half))
            partners = x.concat(*(x.slice(a, start, length) for start, length in parts if length))
        cos, sin = map(x.input, self._tables(heads, size))
        return x.add(x.mul(a, cos), x.mul(partners, sin))

    def _tables(self, heads: int, size: int) -> list[Value]:
        """Cosines and sines, repeated for each head: XNNPACK wakes its threads to broadcast."""
        if (heads, size) in self.tables:
            return self.tables[heads, size]
        m = self.m
        rotation = self.rotation
        (most,) = self.positions.shape
        half = torch.tensor(rotation.frequencies)
        # Each pair's first sine is negated. The rest of a head turns by no angle.
        paired = torch.stack((-half, half), -1 if rotation.interleaved else 0).flatten()
        frequencies = F.pad(paired, (0, size - len(paired)))
        amplitudes = torch.where(torch.arange(size) < len(paired), rotation.amplitude, 1.0)
        column = m.view(self.positions, most, 1, 1, sizes=[self.count, 1, 1])
        angles = m.call("mul.out", column, frequencies, out=m.tensor(most, 1, size))
        waves = [m.call(f, angles, out=m.tensor(*angles.shape)) for f in ("cos.out", "sin.out")]
        x = Subgraph(m)
        tables = [m.tensor(most, heads, size) for _ in waves]
        repeated = [
            x.mul(x.input(wave), x.constant(amplitudes.expand(heads, -1))) for wave in waves
        ]
        x.call(dict(zip(repeated, tables, strict=True)))
        self.tables[heads, size] = tables
        return tables
