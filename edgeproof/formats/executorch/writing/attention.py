"""Attention over a cache that is inside the program."""

from edgeproof.formats.executorch.writing import products
from edgeproof.formats.executorch.writing.assembler import Value
from edgeproof.formats.executorch.writing.cache import Cache
from edgeproof.formats.executorch.writing.ring import Ring
from edgeproof.graph.nodes import Attention

FEW_KEY_HEADS = 4
"""`products.one_token` does the work once for each key head, so it is kept to a few."""
SCRATCH_FLOATS = 2**23
"""The largest tensor that the products may make. The fused operator works in small blocks."""
FUSED = "llama::custom_sdpa.out"


def attend(node: Attention, q: Value, k: Cache, v: Cache) -> Value:
    """With the whole chunk's queries, or with only its last token's."""
    m = k.m
    ring = k.ring
    out = m.tensor(*q.shape)
    if q.shape[1] == 1:
        _last_token(node, q, k, v, out)
        return out
    with m.when(ring.single):
        _last_token(node, q, k, v, out)
    with m.when(ring.several), m.when(ring.direct):
        _many_tokens(ring, node, q, [k.first(ring.span), v.first(ring.span)], out)
    if ring.wraps:
        with m.when(ring.masked):
            _many_tokens(ring, node, q, [k.with_overwritten(), v.with_overwritten()], out)
    return out


def _last_token(node: Attention, q: Value, k: Cache, v: Cache, out: Value) -> None:
    m = k.m
    ring = k.ring
    if k.heads > FEW_KEY_HEADS and node.cap is None:
        kv = k.first(ring.live), v.first(ring.live)
        m.call(FUSED, q, *kv, ring.before, None, 0.0, True, node.scale, out=out)
    else:
        products.one_token(m, node, q, k.rows(), v.rows(), out)


def _many_tokens(ring: Ring, node: Attention, q: Value, kv: list[Value], out: Value) -> None:
    m = ring.m
    _, most, heads, _ = q.shape
    _, keys, shared, size = kv[0].shape
    mask = m.view(ring.mask, most, keys, sizes=[ring.chunk.count, ring.span])
    if node.cap is not None:  # The fused operator has no soft-cap.
        products.many_tokens(m, node, q, kv, mask, out)
        return
    longest = SCRATCH_FLOATS // max(most * heads, shared * size)
    with m.when(m.number("le", ring.span, longest)):
        products.many_tokens(m, node, q, kv, mask, out)
    with m.when(m.number("gt", ring.span, longest)):
        m.call(FUSED, q, *kv, 0, mask, 0.0, False, node.scale, out=out)
