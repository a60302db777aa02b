"""Attention over a cache that is inside the program."""

from edgeproof.formats.executorch import products
from edgeproof.formats.executorch.assembler import Value
from edgeproof.formats.executorch.ring import Ring
from edgeproof.graph.nodes import Attention

FEW_KEY_HEADS = 4
"""`products.one_token` does the work once for each key head, so it is kept to a few."""
SCRATCH_FLOATS = 2**23
"""The largest tensor that the products may make. The fused operator works in small blocks."""
FUSED = "llama::custom_sdpa.out"


def attend(ring: Ring, node: Attention, q: Value, k: Value, v: Value) -> Value:
    m, caches = ring.m, [ring.cache_for(new) for new in (k, v)]
    out = m.tensor(*q.shape)
    if node.cap is None:
        with m.when(ring.direct):
            for new, cache in zip((k, v), caches, strict=True):
                m.call("llama::update_cache.out", new, cache, ring.slot, out=m.tensor(1))
            with m.when(ring.single):
                _one_token(ring, node, q, caches, out)
            with m.when(ring.several):
                written = [m.part(c, [1, ring.span, *c.shape[2:]], *c.shape) for c in caches]
                _many_tokens(ring, node, q, written, out)
    if ring.wraps or node.cap is not None:
        with m.when(ring.masked):
            seen = [_read_then_write(ring, new, c) for new, c in zip((k, v), caches, strict=True)]
            _many_tokens(ring, node, q, seen, out)
    return out


def _read_then_write(ring: Ring, new: Value, cache: Value) -> Value:
    m, (_, most, *heads) = ring.m, new.shape
    both = m.tensor(1, ring.reach + most, *heads)
    m.call("cat.out", [ring.held_part(cache), new], 1, out=both)
    # Rows are written in order, so the newest key stays where two share a slot.
    m.call("llama::update_cache_with_indices.out", new, cache, 0, ring.slots, out=m.tensor(1))
    return both


def _one_token(ring: Ring, node: Attention, q: Value, caches: list[Value], out: Value) -> None:
    m, (_, _, shared, size) = ring.m, caches[0].shape
    if shared > FEW_KEY_HEADS:
        m.call(FUSED, q, *caches, ring.before, None, 0.0, True, node.scale, out=out)
    else:
        rows = [m.part(c, [ring.live, shared * size], ring.reach, shared * size) for c in caches]
        products.one_token(m, node, q, rows, out)


def _many_tokens(ring: Ring, node: Attention, q: Value, kv: list[Value], out: Value) -> None:
    m, (_, most, heads, _), (_, keys, shared, size) = ring.m, q.shape, kv[0].shape
    mask = m.view(ring.mask, most, keys, sizes=[ring.chunk.count, ring.span])
    if node.cap is not None:  # The fused operator has no soft-cap.
        products.many_tokens(m, node, q, kv, mask, out)
        return
    longest = SCRATCH_FLOATS // max(most * heads, shared * size)
    with m.when(m.number("le", ring.span, longest)):
        products.many_tokens(m, node, q, kv, mask, out)
    with m.when(m.number("gt", ring.span, longest)):
        m.call(FUSED, q, *kv, 0, mask, 0.0, False, node.scale, out=out)
