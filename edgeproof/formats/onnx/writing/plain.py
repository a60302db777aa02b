"""Attention in plain operators, whole or a few queries at a time. Heads come before tokens."""

from dataclasses import dataclass

import torch

from edgeproof.formats.onnx.writing.builder import END, Builder
from edgeproof.graph import nodes as n

MASKED = {torch.float32: -1e30, torch.float16: -30_000.0}
NEGLIGIBLE = 64
"""A score this far below another takes no weight."""
SWAP = [0, 2, 1, 3]


@dataclass(frozen=True)
class Plain:
    b: Builder
    node: n.Attention
    groups: int
    dtype: torch.dtype

    def split_heads(self, x: str) -> str:
        x = self.b.op("Reshape", x, [0, 0, -1, self.node.shape[1]])
        return self.b.op("Transpose", x, perm=SWAP)

    def mask(self, queries: str, keys: str, padding: str) -> str:
        """From positions. It hides padding, the future and what lies beyond the window."""
        b = self.b
        node = self.node
        rows = b.op("Unsqueeze", b.cast(queries, torch.float32), [1])
        distance = b.op("Sub", rows, b.cast(keys, torch.float32))
        outside = b.op("Less", distance, torch.tensor(0.0))
        if node.window:
            beyond = b.op("Greater", distance, torch.tensor(node.window - 0.5))
            outside = b.op("Or", outside, beyond)
        hidden = b.op("Add", b.cast(outside, torch.float32), padding)  # [batch, 1, queries, keys]
        masked = -2 * node.cap - NEGLIGIBLE if node.cap else MASKED[self.dtype]
        return b.cast(b.op("Mul", hidden, torch.tensor(masked)), self.dtype)

    def attend(self, q: str, keys: str, values: str, mask: str) -> str:
        """Returns [batch, queries, heads * size]."""
        b = self.b
        heads, size = self.node.shape
        cap = self.node.cap
        # The heads that share a key head are its rows: [batch, groups, shared * queries, keys].
        q = b.op("Reshape", q, [0, self.groups, -1, size])
        q = b.op("Mul", q, torch.tensor(self.node.scale / (cap or 1), dtype=self.dtype))
        scores = b.op("MatMul", q, b.op("Transpose", keys, perm=[0, 1, 3, 2]))
        if cap:
            scores = b.op("Mul", b.op("Tanh", scores), torch.tensor(cap, dtype=self.dtype))
        scores = b.op("Add", b.op("Reshape", scores, [0, heads, -1, 0]), mask)
        shares = b.op("Reshape", b.op("Softmax", scores), [0, self.groups, -1, 0])
        y = b.op("Reshape", b.op("MatMul", shares, values), [0, heads, -1, size])
        return b.op("Reshape", b.op("Transpose", y, perm=SWAP), [0, 0, heads * size])

    def attend_in_chunks(self, q: str, keys: str, values: str, padding: str, step: str) -> str:
        """`step` queries at a time, each time with only the keys that they can see."""
        b = self.b
        heads, size = self.node.shape
        window = self.node.window
        new, total = (b.op("Shape", x, start=2, end=3) for x in (q, keys))
        last = b.op("Sub", new, 1)
        past = b.op("Sub", total, new)

        def chunk(index: str) -> str:
            first = b.op("Mul", index, step)
            # A Loop's results have one shape, so the last chunk repeats the last query.
            rows = b.op("Min", b.op("Range", first, b.op("Add", first, step), 1), last)
            queries = b.op("Add", rows, past)
            end = b.op("Add", b.op("Slice", queries, [-1], [END]), 1)
            start = b.value([0])
            if window:
                start = b.op("Max", b.op("Sub", b.op("Add", first, past), window - 1), 0)
            seen = b.op("Range", b.op("Squeeze", start), b.op("Squeeze", end), 1)
            mask = self.mask(queries, seen, b.op("Slice", padding, start, end, [3]))
            k, v = (b.op("Slice", x, start, end, [2]) for x in (keys, values))
            return self.attend(b.op("Gather", q, rows, axis=2), k, v, mask)

        count = b.op("Squeeze", b.op("Add", b.op("Div", last, step), 1))
        y = b.op("Transpose", b.repeat(count, chunk, self.dtype), perm=[1, 0, 2, 3])
        return b.op("Slice", b.op("Reshape", y, [0, -1, heads * size]), [0], new, [1])
