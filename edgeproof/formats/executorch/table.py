"""The vocabulary's tables: the embedding, and a head that may work in two stages."""

import math

import torch

from edgeproof.formats.executorch.assembler import Assembler, Value
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.store import EMBEDDING, REMAINDER, RESCORED, Weights

FLOAT = 6
"""The ScalarType of fp32."""


def embed(m: Assembler, graph: Graph, weights: Weights, tokens: Value) -> Value:
    table = weights.matrix(graph.head.name if graph.tied else EMBEDDING)
    out = m.tensor(*tokens.shape, *graph.embedding.shape)
    if table is None:
        floats = weights.tensor(graph.embedding.weight).float()
        return m.call("embedding.out", floats, tokens, -1, False, False, out=out)
    if table.bits == 8:
        args = (table.values, table.scales.flatten(), None, -128, 127, tokens)
        return m.call("quantized_decomposed::embedding_byte.out", *args, out=out)
    remainder = weights.matrix(REMAINDER)
    assert remainder
    # The head's bytes are in XNNPACK's order, so its rows come out with neighbours swapped.
    x, swapped = Subgraph(m), _nibble_rows(m, table, tokens)
    pairs = x.reshape(x.input(swapped), (1, math.prod(out.shape) // 2, 2))
    rows = x.reshape(x.concat(x.slice(pairs, 1, 1), x.slice(pairs, 0, 1)), out.shape)
    x.call({x.add(rows, x.input(_nibble_rows(m, _swapped(remainder), tokens))): out})
    return out


def rescore(m: Assembler, logits: Value, hidden: Value, remainder: Quantized) -> Value:
    """Add to the highest logits what the 4-bit head left out of them."""
    vocabulary, width = remainder.values.shape
    flat = m.view(logits, vocabulary)
    best = _highest(m, flat)
    rows = _nibble_rows(m, _swapped(remainder), best)
    column = m.call("mm.out", rows, m.view(hidden, width, 1), out=m.tensor(*best.shape, 1))
    change = m.view(column, *best.shape)
    return m.view(
        m.call("scatter_add.out", flat, 0, best, change, out=m.tensor(vocabulary)), *logits.shape
    )


def _highest(m: Assembler, logits: Value) -> Value:
    """Their indices. `topk` is slow, so it sees only a grid's columns with the highest maxima."""
    (vocabulary,) = logits.shape
    rows = math.gcd(vocabulary, 32)
    columns = vocabulary // rows
    if rows == 1 or columns < RESCORED:
        return m.topk(logits, min(RESCORED, vocabulary))[1]
    x, maxima = Subgraph(m), m.tensor(columns)
    y = x.input(logits)
    while (half := x.shape(y)[0] // 2) >= columns:
        y = x.binary("Maximum", x.slice(y, 0, half), x.slice(y, half, half))
    x.call({y: maxima})
    count, starts = rows * RESCORED, torch.arange(rows)[:, None] * columns
    grid = m.tensor(rows, RESCORED, dtype=torch.int64)
    m.call("add.out", starts, m.topk(maxima, RESCORED)[1], 1, out=grid)
    candidates = m.view(grid, count, dtype=torch.int64)
    scores = m.call("index_select.out", logits, 0, candidates, out=m.tensor(count))
    best = m.tensor(RESCORED, dtype=torch.int64)
    return m.call("index_select.out", candidates, 0, m.topk(scores, RESCORED)[1], out=best)


def _swapped(table: Quantized) -> Quantized:
    """The embedding kernel reads a byte's high half first."""
    return Quantized(table.values.unflatten(1, (-1, 2)).flip(-1).flatten(1), table.scales, 4)


def _nibble_rows(m: Assembler, table: Quantized, indices: Value) -> Value:
    out = m.tensor(*indices.shape, table.values.shape[1])
    args = (table.nibbles(), table.scales, None, -8, 7, indices, FLOAT)
    return m.call("quantized_decomposed::embedding_4bit.dtype_out", *args, out=out)
