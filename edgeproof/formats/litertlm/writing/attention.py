"""Attention over caches that hold the whole context, so that the engine can go back anywhere.

Keys and values are both [1, heads, positions, size], so a window is a copy of whole rows.
"""

from functools import cached_property

import torch

from edgeproof.formats.litertlm.writing.positions import Positions
from edgeproof.formats.litertlm.writing.subgraph import FLOAT, INT, Value, options
from edgeproof.graph import nodes as n

POSITION_AXIS = 2
HIDDEN = -30_000.0
"""Added to the score of a key before a window. It leaves room in fp16."""


class Attention:
    def __init__(self, positions: Positions) -> None:
        self.g = positions.g
        self.positions = positions
        self._windows: dict[int, tuple[Value, Value]] = {}

    def extend(self, name: str, x: Value) -> Value:
        """The cache of this name, with a step's [1, tokens, heads, size] in it."""
        g = self.g
        _, _, heads, size = x.shape
        cache = g.input(name, (1, heads, self.positions.capacity, size))
        inputs = [cache, g.transpose(x, 0, 2, 1, 3), self._start]
        return g.op("DYNAMIC_UPDATE_SLICE", inputs, cache.shape)

    def attend(self, node: n.Attention, q: Value, keys: Value, values: Value) -> Value:
        g = self.g
        _, tokens, heads, size = q.shape
        groups = keys.shape[1]
        mask = self._causal
        if node.window and node.window < self.positions.capacity:
            seen, mask = self._window(node.window)
            keys = g.gather(keys, seen, POSITION_AXIS)
            values = g.gather(values, seen, POSITION_AXIS)
        q = g.transpose(g.mul(q, node.scale / (node.cap or 1)), 0, 2, 1, 3)
        # The heads that share a cache are rows of one product.
        q = g.reshape(q, 1, groups, heads // groups * tokens, size)
        scores = g.matmul(q, keys, transposed=True)
        if node.cap:
            scores = g.mul(g.unary("TANH", scores), node.cap)
        masked = g.add(g.reshape(scores, 1, heads, tokens, scores.shape[-1]), mask)
        shares = g.op("SOFTMAX", [masked], masked.shape, FLOAT, options("SoftmaxOptions", beta=1))
        y = g.matmul(g.reshape(shares, *scores.shape), values)
        return g.transpose(g.reshape(y, 1, heads, tokens, y.shape[-1]), 0, 2, 1, 3)

    @cached_property
    def _start(self) -> Value:
        """Where a step begins along each axis of a cache, [4]."""
        g = self.g
        return g.concat([g.constant([0, 0], INT), self.positions.first, g.constant([0], INT)])

    @property
    def _causal(self) -> Value:
        return self.g.input("mask", (1, 1, self.positions.tokens, self.positions.capacity))

    def _window(self, window: int) -> tuple[Value, Value]:
        """The positions that a step can see, [keys], and its mask, [1, 1, tokens, keys]."""
        if window in self._windows:
            return self._windows[window]
        g = self.g
        tokens = self.positions.tokens
        capacity = self.positions.capacity
        keys = min(window + tokens - 1, capacity)
        start = g.clamp(g.sub(self.positions.first, window - 1), 0, capacity - keys)
        seen = g.add(start, torch.arange(keys))
        queries = g.reshape(self.positions.all, 1, 1, tokens, 1)
        distance = g.sub(queries, g.reshape(seen, 1, 1, 1, keys))
        too_early = g.cast(g.binary("GREATER", distance, window - 1), FLOAT)
        mask = g.binary("MINIMUM", g.gather(self._causal, seen, axis=3), g.mul(too_early, HIDDEN))
        self._windows[window] = seen, mask
        return seen, mask
