"""The states of convolutions and of the delta rule, and how a caller that goes back gets them.

A state cannot be taken back, and keeping one for each position would dwarf the model. So the
program keeps every token, and the states as they stood at the start of its last few steps of
several tokens, which is where chat clients return to. For any other position it takes the
nearest snapshot before it, or the empty state, and feeds the tokens from there again.
"""

import math

import torch

from edgeproof.formats.executorch.writing.assembler import Assembler, Value

SNAPSHOTS = 3
"""A turn's start, the end of the user's message, and one more."""


class States:
    """Made before the first chunk of a call. A snapshot at position 0 is a free one."""

    def __init__(self, m: Assembler, tokens: Value, first: Value, reached: Value) -> None:
        self.m = m
        self.first = first
        context = tokens.shape[1]
        self.known = m.value(0)
        with m.when(m.number("gt", first, self.known)):
            m.fail()  # The tokens before it were never fed.
        log = m.tensor(1, context, 1, 1, dtype=torch.int64, kept=True)
        count = m.number("aten::sym_size.int", tokens, 1)
        m.write(m.view(tokens, *log.shape, sizes=[1, count, 1, 1]), log, first)
        self.tokens = m.view(log, 1, context)
        """The conversation's, by position."""
        m.assign(self.known, first)

        self.taken = [m.value(0) for _ in range(SNAPSHOTS)]
        self.resume = m.number("add", 0, 0)
        self.source = m.number("add", 0, 0)
        """The position to run from, and the snapshot that has its states."""
        oldest = m.number("add", context, 0)
        self.target = m.number("add", 0, 0)
        for slot, position in enumerate(self.taken):
            with m.when(m.number("gt", position, first)):
                m.assign(position, 0)
            with m.when(m.number("gt", position, self.resume)):
                m.assign(self.resume, position)
                m.assign(self.source, slot)
            with m.when(m.number("lt", position, oldest)):
                m.assign(oldest, position)
                m.assign(self.target, slot)
        self.after_source = m.number("add", self.source, 1)

        returned = m.number("sub", reached, first)
        wanted = m.number("sym_max", returned, m.number("sub", count, 1))
        self.saves = m.both(wanted, m.number("sub", first, self.resume))
        self.loads = m.both(returned, self.resume)
        with m.when(m.number("eq", returned, 0)):
            m.assign(self.resume, first)

    def open_chunk(self, start: Value, end: Value) -> None:
        """Ends a chunk of tokens that are fed again where the caller's begin."""
        m = self.m
        with m.when(m.number("lt", start, self.first)):
            m.number("sym_min", end, self.first, out=end)
        self.emptying = m.number("eq", start, 0)
        self.loading = m.value(False)
        self.saving = m.value(False)
        for now, planned, at in (
            (self.loading, self.loads, self.resume),
            (self.saving, self.saves, self.first),
        ):
            m.number("eq", 0, 1, out=now)
            with m.when(planned):
                m.number("eq", start, at, out=now)
        self._mark(0)

    def close_chunk(self, end: Value) -> None:
        self._mark(self.first)
        self.m.number("sym_max", self.known, end, out=self.known)

    def state(self, *shape: int) -> Value:
        """A layer's, as it stands at the chunk's start. The layer updates it in place."""
        m = self.m
        size = math.prod(shape)
        state = m.tensor(*shape, kept=True)
        snapshots = m.tensor(1, SNAPSHOTS, 1, size, kept=True)
        flat = m.view(state, 1, 1, 1, size)
        with m.when(self.emptying):
            m.call("full.out", shape, 0.0, out=state)
        with m.when(self.loading):
            bounds = (1, self.source, self.after_source, 1)
            m.call("slice_copy.Tensor_out", snapshots, *bounds, out=flat)
        with m.when(self.saving):
            m.write(flat, snapshots, self.target)
        return state

    def _mark(self, position: Value | int) -> None:
        """A snapshot counts only once every layer has written its part."""
        with self.m.when(self.saving):
            for slot, taken in enumerate(self.taken):
                with self.m.when(self.m.number("eq", self.target, slot)):
                    self.m.assign(taken, position)
