"""What a step's layers share, all made from its positions.

A GPU computes in fp16, which cannot count past 2048. So positions stay integers, and only ever
choose rows of tables.
"""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.formats.litertlm.writing.subgraph import FLOAT, INT, Subgraph, Value
from edgeproof.graph import nodes as n

FINE_STEPS = 64
"""An angle is the sum of a coarse and a fine one, so that two short tables serve any context."""


class Positions:
    def __init__(self, g: Subgraph, tokens: int, capacity: int) -> None:
        self.g = g
        self.tokens = tokens
        self.capacity = capacity
        self.all = g.input("input_pos", (tokens,), INT)
        """The engine pads a step at its end, with position 0."""
        self._waves: dict[tuple[n.Rotation, int], tuple[Value, Value]] = {}

    @cached_property
    def first(self) -> Value:
        """[1]."""
        return self.g.slice(self.all, 0, 1)

    @cached_property
    def real(self) -> Value:
        """1 for a token and 0 for padding, [tokens]."""
        g = self.g
        counted = g.add(self.first, torch.arange(self.tokens))
        return g.cast(g.binary("EQUAL", self.all, counted), FLOAT)

    @cached_property
    def count(self) -> Value:
        """How many tokens are not padding, [1]."""
        return self.g.cast(self.g.reduce("SUM", self.real), INT)

    @cached_property
    def continues(self) -> Value:
        """0 at position 0, and otherwise 1, [1]. Going back to the start clears no state."""
        return self.g.cast(self.g.binary("GREATER", self.first, 0), FLOAT)

    def rows_of(self, table: Tensor) -> Value:
        """Each position's row, [1, tokens, width]."""
        rows = self.g.look_up(self.g.constant(table), self.all)
        return self.g.reshape(rows, 1, *rows.shape)

    def scale(self, node: n.ScaleByPosition, x: Value) -> Value:
        reached = torch.arange(self.capacity)[:, None] >= torch.tensor(node.starts)
        factors = self.rows_of(torch.tensor(node.factors)[reached.sum(1, keepdim=True) - 1])
        return self.g.mul(x, self.g.reshape(factors, 1, self.tokens, *[1] * len(node.shape)))

    def rotate(self, rotation: n.Rotation, x: Value) -> Value:
        """Turn heads, [1, tokens, heads, size]."""
        g = self.g
        size = x.shape[-1]
        half = len(rotation.frequencies)
        if rotation.interleaved:
            swap = torch.eye(size)[torch.arange(2 * half) ^ 1]
            partners = g.linear(x, F.pad(swap, (0, 0, 0, size - 2 * half)))
        else:
            spans = ((half, half), (0, half), (2 * half, size - 2 * half))
            partners = g.concat([g.slice(x, start, length) for start, length in spans if length])
        if (rotation, size) not in self._waves:
            self._waves[rotation, size] = self._cos_and_sin(rotation, size)
        cos, sin = self._waves[rotation, size]
        return g.add(g.mul(x, cos), g.mul(partners, sin))

    def _cos_and_sin(self, rotation: n.Rotation, size: int) -> tuple[Value, Value]:
        """[1, tokens, 1, size]. Each pair's first sine is negated, and the rest does not turn."""
        g = self.g
        half = torch.tensor(rotation.frequencies, dtype=torch.float64)
        paired = torch.stack((-half, half), -1 if rotation.interleaved else 0).flatten()
        frequencies = F.pad(paired, (0, size - len(paired)))
        amplitudes = torch.where(torch.arange(size) < len(paired), rotation.amplitude, 1.0)

        def waves(steps: Tensor, amplitude: Tensor | float, rows: Value) -> list[Value]:
            angles = steps[:, None] * frequencies
            tables = (g.constant(wave * amplitude) for wave in (angles.cos(), angles.sin()))
            return [g.reshape(g.look_up(each, rows), 1, self.tokens, 1, size) for each in tables]

        coarse_rows = g.binary("FLOOR_DIV", self.all, FINE_STEPS)
        fine_rows = g.sub(self.all, g.mul(coarse_rows, FINE_STEPS))
        coarse_steps = FINE_STEPS * torch.arange(math.ceil(self.capacity / FINE_STEPS))
        coarse_cos, coarse_sin = waves(coarse_steps, amplitudes, coarse_rows)
        fine_cos, fine_sin = waves(torch.arange(FINE_STEPS), 1, fine_rows)
        cos = g.sub(g.mul(coarse_cos, fine_cos), g.mul(coarse_sin, fine_sin))
        sin = g.add(g.mul(coarse_sin, fine_cos), g.mul(coarse_cos, fine_sin))
        return cos, sin
