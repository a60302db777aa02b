"""Where each position lies in a layer's cache, and what a chunk of tokens may see of it.

A cache holds `reach` positions: the layer's window, or the context. Position p lives in slot
p % reach. Every chunk works out what the slots hold from its own position, so what an earlier
conversation left behind is never read.

A ring that has wrapped has lost keys, which a caller that goes back needs. So each has a history
as long as the context, which is written with it and read only to refill it after such a return.
"""

from dataclasses import dataclass

import torch

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.xnnpack import Subgraph


@dataclass(frozen=True)
class Chunk:
    """The tokens going through the layers now."""

    start: Value
    count: Value
    end: Value
    positions: Value
    """float [count]"""
    reached: Value
    """Where the chunk before this one ended, in this call or the last."""


class Ring:
    """What one chunk needs to know of all the caches of one size."""

    def __init__(self, m: Assembler, chunk: Chunk, reach: int, context: int, history: bool) -> None:
        self.m = m
        self.chunk = chunk
        self.reach = reach
        self.context = context
        self.wraps = reach < context
        self.history = history and self.wraps
        self.slot = m.number("mod", chunk.start, reach)
        self.filled = m.number("sym_min", chunk.start, reach)
        """The slots that hold a position before the chunk."""
        self.live = m.number("sym_min", chunk.end, reach)
        """The keys that the chunk's last token sees. All but its own are `before`."""
        self.before = m.number("sub", self.live, 1)
        self.single = m.number("eq", chunk.count, 1)
        self.several = m.number("gt", chunk.count, 1)
        # Several tokens written past the end would overwrite keys that the first of them needs.
        overruns = m.both(m.number("sub", chunk.count, 1), m.number("sub", chunk.end, reach))
        self.masked = overruns
        self.direct = m.number("sym_not", overruns)
        if self.history:
            self.returned = m.both(chunk.start, self._distance_back())
            with m.when(self.returned):
                self.refill = self._held(torch.int64)
        elif self.wraps:
            self._refuse_lost_keys()
        with m.when(self.several):
            self.span = m.number("add", self.filled, chunk.count)
            self.mask, self.slots = self._mask(), self._slots()

    def cache_for(self, new: Value) -> Value:
        """A layer's keys or values up to the chunk, [1, reach, heads, head size]."""
        m = self.m
        heads = new.shape[2:]
        cache = m.tensor(1, self.reach, *heads, dtype=new.dtype, kept=True)
        if self.history:
            history = m.tensor(1, self.context, *heads, dtype=new.dtype, kept=True)
            with m.when(self.returned):
                m.call("index_select.out", history, 1, self.refill, out=self.held_part(cache))
            m.write(new, history, self.chunk.start)
        return cache

    def held_part(self, cache: Value) -> Value:
        return self.m.part(cache, [1, self.filled, *cache.shape[2:]], *cache.shape)

    def _distance_back(self) -> Value:
        return self.m.number("sub", self.chunk.reached, self.chunk.start)

    def _refuse_lost_keys(self) -> None:
        """With no history, a wrapped ring can start again, or repeat its last token."""
        m = self.m
        chunk = self.chunk
        too_far = m.number("sym_min", chunk.start, m.number("sub", self._distance_back(), 1))
        wrapped = m.number("sub", chunk.reached, self.reach)
        with m.when(m.both(too_far, wrapped)):
            m.fail()

    def _held(self, dtype: torch.dtype) -> Value:
        """The position in each filled slot. Slot j's is (newest - j) % reach before the newest."""
        m = self.m

        def call(operator: str, *args: Value | int) -> Value:
            return m.call(operator, *args, out=m.tensor(self.reach, dtype=dtype))

        newest = m.number("sub", self.chunk.start, 1)
        newest_less_slot = call(
            "arange.start_out", newest, m.number("sub", newest, self.filled), -1
        )
        age = call("remainder.Scalar_out", newest_less_slot, self.reach)
        return call("rsub.Scalar_out", age, newest, 1)

    def _mask(self) -> Value:
        """[queries, filled slots and then new keys]: 0 within the window, and very low outside."""
        m = self.m
        chunk = self.chunk
        reach = self.reach
        (most,) = chunk.positions.shape
        both = [self._held(torch.float32), chunk.positions]
        keys = m.call("cat.out", both, 0, out=m.tensor(reach + most))
        queries = m.view(chunk.positions, most, 1, sizes=[chunk.count, 1])
        x = Subgraph(m)
        distance = x.sub(x.input(queries), x.input(keys))
        room = x.sub(x.constant(reach - 1.0), distance)
        outside = x.binary("Minimum", x.binary("Minimum", distance, room), x.constant(0.0))
        mask = m.tensor(most, reach + most)
        x.call({x.mul(outside, x.constant(1e30)): mask})
        return mask

    def _slots(self) -> Value:
        """Where the new keys go, [1, count]."""
        m = self.m
        chunk = self.chunk
        (most,) = chunk.positions.shape
        whole, slots = (m.tensor(most, dtype=torch.int64) for _ in range(2))
        m.call("arange.start_out", chunk.start, chunk.end, 1, out=whole)
        m.call("remainder.Scalar_out", whole, self.reach, out=slots)
        return m.view(slots, 1, most, sizes=[1, chunk.count])
