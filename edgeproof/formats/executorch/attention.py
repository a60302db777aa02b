"""Attention with its cache inside the program.

A layer's cache holds `reach` positions: its window, or the context. Position p lives in slot
p % reach. Every step works out what the slots hold from its own position, so what an earlier
conversation left behind is never read.
"""

from dataclasses import dataclass

import torch

from edgeproof.formats.executorch.method import Method, Value
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph.nodes import Attention

FEW_KEY_HEADS = 4
"""`_one_token` does as many times the work as there are key heads, so it is kept to a few."""


@dataclass(frozen=True)
class Step:
    """The tokens going through the layers now."""

    start: Value
    count: Value
    end: Value
    positions: Value
    """float [count]"""


class Ring:
    """What one step needs to know of all the caches of one size."""

    def __init__(self, m: Method, step: Step, reach: int, context: int, capped: bool) -> None:
        self.m, self.step, self.reach = m, step, reach
        self.wraps = reach < context
        self.slot = m.number("mod", step.start, reach)
        self.filled = m.number("sym_min", step.start, reach)
        self.before = m.number("sym_min", step.start, reach - 1)
        self.live = m.number("add", self.before, 1)
        self.single, self.several = m.number("eq", step.count, 1), m.number("gt", step.count, 1)
        # Several tokens written past the end would overwrite keys that the first of them needs.
        overrun = m.number("mul", m.number("sub", step.count, 1), m.number("sub", step.end, reach))
        self.masked = m.value(True) if capped else m.number("gt", overrun, 0)
        self.direct = m.number("le", overrun, 0)
        if self.wraps or capped:
            with m.when(self.masked):
                self.mask, self.slots = self._mask_and_slots()

    def _mask_and_slots(self) -> tuple[Value, Value]:
        """The mask over [filled slots, new keys], and the slots that the new keys go to."""
        m, step, reach = self.m, self.step, self.reach
        (chunk,) = step.positions.shape
        # Slot j holds the position that is (start - 1 - j) % reach before start - 1.
        newest = m.number("sub", step.start, 1)
        older = m.number("sub", newest, self.filled)
        back = m.call("arange.start_out", newest, older, -1, out=m.tensor(reach))
        age = m.call("remainder.Scalar_out", back, reach, out=m.tensor(reach))
        held = m.call("rsub.Scalar_out", age, newest, 1, out=m.tensor(reach))
        keys = m.call("cat.out", [held, step.positions], 0, out=m.tensor(reach + chunk))
        queries = m.view(step.positions, chunk, 1, sizes=[step.count, 1])

        x = Subgraph(m)
        distance = x.binary("Subtract", x.input(queries), x.input(keys))
        room = x.binary("Subtract", x.constant(reach - 1.0), distance)
        outside = x.binary("Minimum", x.binary("Minimum", distance, room), x.constant(0.0))
        mask = m.tensor(chunk, reach + chunk)
        x.call({x.mul(outside, x.constant(1e30)): mask})

        whole = m.call(
            "arange.start_out", step.start, step.end, 1, out=m.tensor(chunk, dtype=torch.int64)
        )
        slots = m.call("remainder.Scalar_out", whole, reach, out=m.tensor(chunk, dtype=torch.int64))
        return mask, m.view(slots, 1, chunk, sizes=[1, step.count], dtype=torch.int64)

    def attend(self, node: Attention, q: Value, k: Value, v: Value) -> Value:
        m = self.m
        caches = [m.tensor(1, self.reach, *new.shape[2:], kept=True) for new in (k, v)]
        out = m.tensor(*q.shape)
        if node.cap is None:
            with m.when(self.direct):
                for new, cache in zip((k, v), caches, strict=True):
                    m.call("llama::update_cache.out", new, cache, self.slot, out=m.tensor(1))
                self._direct(node, q, caches, out)
        if self.wraps or node.cap is not None:
            with m.when(self.masked):
                seen = [
                    self._read_then_write(new, c) for new, c in zip((k, v), caches, strict=True)
                ]
                if node.cap is None:
                    self._fused(node, q, seen, 0, self.mask, out)
                else:
                    self._capped(node.scale, node.cap, q, seen, out)
        return out

    def _direct(self, node: Attention, q: Value, caches: list[Value], out: Value) -> None:
        if caches[0].shape[2] > FEW_KEY_HEADS:
            self._fused(node, q, caches, self.before, None, out)
            return
        with self.m.when(self.single):
            self._one_token(node, q, caches, out)
        with self.m.when(self.several):
            self._fused(node, q, caches, self.before, None, out)

    def _read_then_write(self, new: Value, cache: Value) -> Value:
        m, (_, chunk, *heads) = self.m, new.shape
        old = m.call(
            "slice_copy.Tensor_out", cache, 1, 0, self.filled, 1, out=m.tensor(*cache.shape)
        )
        both = m.call("cat.out", [old, new], 1, out=m.tensor(1, self.reach + chunk, *heads))
        # Rows are written in order, so the newest key stays where two share a slot.
        m.call("llama::update_cache_with_indices.out", new, cache, 0, self.slots, out=m.tensor(1))
        return both

    def _fused(
        self,
        node: Attention,
        q: Value,
        kv: list[Value],
        start: Value | int,
        mask: Value | None,
        out: Value,
    ) -> None:
        causal = mask is None
        self.m.call("llama::custom_sdpa.out", q, *kv, start, mask, 0.0, causal, node.scale, out=out)

    def _one_token(self, node: Attention, q: Value, caches: list[Value], out: Value) -> None:
        """Two XNNPACK products read the cache once. The fused operator reads it for each head.

        A slot's key heads stay side by side, and a query is zero under all but its own.
        """
        m, x = self.m, Subgraph(self.m)
        (heads, size), shared = node.shape, caches[0].shape[2]
        k, v = (x.input(m.first_rows(c, self.live, self.reach, shared * size)) for c in caches)
        own = torch.eye(shared).repeat_interleave(heads // shared, 0)  # [heads, shared]
        spread = x.mul(
            x.reshape(x.input(q), (heads, 1, size), free=0), x.constant(node.scale * own[..., None])
        )
        queries = x.reshape(spread, (heads, shared * size), free=0)
        y = x.matmul(x.unary("Softmax", x.matmul(queries, k, transposed=True)), v)
        if shared > 1:
            y = x.matmul(x.constant(own[:, None]), x.reshape(y, (heads, shared, size), free=0))
        x.call({x.reshape(y, q.shape): out})

    def _capped(self, scale: float, cap: float, q: Value, kv: list[Value], out: Value) -> None:
        """The fused operator has no soft-cap, so this is attention spelled out."""
        x = Subgraph(self.m)
        _, chunk, heads, size = q.shape
        _, span, shared, _ = kv[0].shape
        grouped = x.reshape(x.input(q), (chunk, shared, heads // shared, size), free=0)
        k, v = (x.reshape(x.input(each), (span, shared, 1, size), free=0) for each in kv)
        # [shared, heads // shared, queries, keys]
        scores = x.matmul(x.transpose(grouped, 1, 2, 0, 3), x.transpose(k, 1, 2, 3, 0))
        scores = x.mul(x.unary("Tanh", x.mul(scores, x.constant(scale / cap))), x.constant(cap))
        weights = x.unary("Softmax", x.add(scores, x.input(self.mask)))
        y = x.transpose(x.matmul(weights, x.transpose(v, 1, 2, 0, 3)), 2, 0, 1, 3)
        x.call({x.reshape(y, q.shape): out})
