"""Look tokens up in the vocabulary's table, which a tied head shares."""

import math

from edgeproof.formats.executorch.method import Method, Value
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.store import EMBEDDING, REMAINDER, Weights

FLOAT = 6
"""The ScalarType of fp32."""


def embed(m: Method, graph: Graph, weights: Weights, tokens: Value) -> Value:
    table = weights.matrix(EMBEDDING) or weights.matrix(graph.head.name)
    if table is None:
        out = m.tensor(*tokens.shape, *graph.embedding.shape)
        floats = weights.tensor(graph.embedding.weight).float()
        return m.call("embedding.out", floats, tokens, -1, False, False, out=out)
    rows = _rows(m, table, tokens)
    remainder = weights.matrix(REMAINDER)
    if remainder is None:
        return rows
    x, out = Subgraph(m), m.tensor(*rows.shape)
    total = x.add(x.input(rows), x.input(_rows(m, remainder, tokens)))
    x.call({_swap_neighbours(x, total): out})
    return out


def _rows(m: Method, table: Quantized, tokens: Value) -> Value:
    """Rows as floats. In those of a 4-bit table, each two neighbours come out swapped."""
    out = m.tensor(*tokens.shape, table.values.shape[1])
    if table.bits == 8:
        name, args = (
            "embedding_byte.out",
            (table.values, table.scales.flatten(), None, -128, 127, tokens),
        )
        return m.call(f"quantized_decomposed::{name}", *args, out=out)
    args = (table.nibbles(), table.scales, None, -8, 7, tokens)
    return m.call("quantized_decomposed::embedding_4bit.dtype_out", *args, FLOAT, out=out)


def _swap_neighbours(x: Subgraph, a: int) -> int:
    """XNNPACK reads a byte's low half first, and the embedding kernel its high half."""
    shape = x.shape(a)
    pairs = x.reshape(a, (1, math.prod(shape) // 2, 2))
    return x.reshape(x.concat(x.slice(pairs, 1, 1), x.slice(pairs, 0, 1)), shape)
