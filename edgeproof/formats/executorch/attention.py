"""Attention with its cache inside the program.

A layer's cache holds `reach` positions: its window, or the context. Position p lives in slot
p % reach. Every step works out what the slots hold from its own position, so what an earlier
conversation left behind is never read.
"""

from dataclasses import dataclass

import torch

from edgeproof.formats.executorch import products
from edgeproof.formats.executorch.assembler import Assembler, Value
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph.nodes import Attention

FEW_KEY_HEADS = 4
"""`products.one_token` does the work once for each key head, so it is kept to a few."""
SCRATCH_FLOATS = 2**23
"""The largest tensor that the products may make. The fused operator works in small blocks."""
FUSED = "llama::custom_sdpa.out"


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

    def __init__(self, m: Assembler, step: Step, reach: int, context: int, capped: bool) -> None:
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
        with m.when(self.masked if capped else self.several):
            self.span = m.number("add", self.filled, step.count)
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
                with m.when(self.single):
                    self._one_token(node, q, caches, out)
                with m.when(self.several):
                    written = [m.part(c, [1, self.span, *c.shape[2:]], *c.shape) for c in caches]
                    self._many_tokens(node, q, written, out)
        if self.wraps or node.cap is not None:
            with m.when(self.masked):
                seen = [
                    self._read_then_write(new, c) for new, c in zip((k, v), caches, strict=True)
                ]
                self._many_tokens(node, q, seen, out)
        return out

    def _read_then_write(self, new: Value, cache: Value) -> Value:
        m, (_, chunk, *heads) = self.m, new.shape
        old = m.part(cache, [1, self.filled, *heads], *cache.shape)
        both = m.call("cat.out", [old, new], 1, out=m.tensor(1, self.reach + chunk, *heads))
        # Rows are written in order, so the newest key stays where two share a slot.
        m.call("llama::update_cache_with_indices.out", new, cache, 0, self.slots, out=m.tensor(1))
        return both

    def _one_token(self, node: Attention, q: Value, caches: list[Value], out: Value) -> None:
        m, (_, _, shared, size) = self.m, caches[0].shape
        if shared > FEW_KEY_HEADS:
            m.call(FUSED, q, *caches, self.before, None, 0.0, True, node.scale, out=out)
        else:
            rows = [
                m.part(c, [self.live, shared * size], self.reach, shared * size) for c in caches
            ]
            products.one_token(m, node, q, rows, out)

    def _many_tokens(self, node: Attention, q: Value, kv: list[Value], out: Value) -> None:
        m, (_, chunk, heads, _), (_, keys, shared, size) = self.m, q.shape, kv[0].shape
        mask = m.view(self.mask, chunk, keys, sizes=[self.step.count, self.span])
        if node.cap is not None:  # The fused operator has no soft-cap.
            products.many_tokens(m, node, q, kv, mask, out)
            return
        longest = SCRATCH_FLOATS // max(chunk * heads, shared * size)
        with m.when(m.number("le", self.span, longest)):
            products.many_tokens(m, node, q, kv, mask, out)
        with m.when(m.number("gt", self.span, longest)):
            m.call(FUSED, q, *kv, 0, mask, 0.0, False, node.scale, out=out)
