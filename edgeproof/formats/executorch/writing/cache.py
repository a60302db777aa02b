"""A layer's keys or values, kept as floats, or as bytes with a scale for each token and head."""

import torch

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.ring import Ring
from edgeproof.formats.executorch.writing.xnnpack import Subgraph


class Cache:
    """Making one writes the chunk into it. Any number of attentions may then read it."""

    def __init__(self, ring: Ring, new: Value, bits: int) -> None:
        self.m = m = ring.m
        self.ring = ring
        _, most, self.heads, self.size = new.shape
        fresh = [new] if bits == 32 else _rounded(m, new)
        self.parts = [ring.cache_for(part) for part in fresh]
        with m.when(ring.direct):
            for part, cache in zip(fresh, self.parts, strict=True):
                m.write(part, cache, ring.slot)
        self.joined: list[Value] = []
        """What the ring held and then the chunk, if the chunk ran past the ring's end."""
        if ring.wraps:
            with m.when(ring.masked):
                for part, cache in zip(fresh, self.parts, strict=True):
                    both = m.tensor(1, ring.reach + most, *part.shape[2:], dtype=part.dtype)
                    self.joined.append(
                        m.call("cat.out", [ring.held_part(cache), part], 1, out=both)
                    )
                    m.scatter(part, cache, ring.slots)

    def first(self, count: Value) -> Value:
        """[1, count, heads, head size], in floats."""
        parts = [self.m.part(p, [1, count, *p.shape[2:]], *p.shape) for p in self.parts]
        return _restored(self.m, parts)

    def with_overwritten(self) -> Value:
        return _restored(self.m, self.joined)

    def rows(self) -> list[Value]:
        """What the chunk's last token sees, [keys, heads × head size], and any scales of it."""
        ring = self.ring
        widths = (self.heads * part.shape[-1] for part in self.parts)
        return [
            self.m.part(part, [ring.live, width], ring.reach, width)
            for part, width in zip(self.parts, widths, strict=True)
        ]


def _rounded(m: Assembler, new: Value) -> list[Value]:
    magnitudes = m.call("abs.out", new, out=m.tensor(*new.shape))
    column = (*new.shape[:-1], 1)
    largest = m.call("amax.out", magnitudes, [3], True, out=m.tensor(*column))
    x = Subgraph(m)
    whole = m.tensor(*new.shape, dtype=torch.int8)
    scales = m.tensor(*column)
    step = x.add(x.mul(x.input(largest), x.constant(1 / 127)), x.constant(1e-30))
    x.call({step: scales, x.rounded(x.binary("Div", x.input(new), step)): whole})
    return [whole, scales]


def _restored(m: Assembler, parts: list[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    x = Subgraph(m)
    out = m.tensor(*parts[0].shape)
    x.call({x.mul(x.floats(parts[0]), x.input(parts[1])): out})
    return out
