"""The vocabulary's tables: the embedding, and a head that may work in two stages."""

import math

import torch

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.formats.executorch.assembler import Assembler, Value
from edgeproof.formats.executorch.ring import Chunk
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph.nodes import Embed, EmbedPosition, Graph
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.store import EMBEDDING, REMAINDER, RESCORED, Weights

FLOAT = 6
"""The ScalarType of fp32."""


def embed(m: Assembler, graph: Graph, node: Embed, weights: Weights, tokens: Value) -> Value:
    main = node is graph.embedding
    table = weights.matrix((graph.head.name if graph.tied else EMBEDDING) if main else node.name)
    out = m.tensor(*tokens.shape, *node.shape)
    if node.rows < graph.embedding.rows:
        inside = m.tensor(*tokens.shape, dtype=torch.bool)
        m.call("lt.Scalar_out", tokens, node.rows, out=inside)
        rows = m.tensor(*tokens.shape, dtype=torch.int64)
        tokens = m.call("where.self_out", inside, tokens, torch.tensor([0]), out=rows)
    if table is None:
        floats = weights.tensor(node.weight).float()
        return m.call("embedding.out", floats, tokens, -1, False, False, out=out)
    if table.bits == 8:
        args = (table.values, table.scales.flatten(), None, -128, 127, tokens)
        return m.call("quantized_decomposed::embedding_byte.out", *args, out=out)
    if not (main and graph.tied):
        return _nibble_rows(m, table, tokens)
    remainder = weights.matrix(REMAINDER)
    assert remainder
    # The head's bytes are in XNNPACK's order, so its rows come out with neighbours swapped.
    x, swapped = Subgraph(m), _nibble_rows(m, table, tokens, shared=True)
    pairs = x.reshape(x.input(swapped), (1, math.prod(out.shape) // 2, 2))
    rows = x.reshape(x.concat(x.slice(pairs, 1, 1), x.slice(pairs, 0, 1)), out.shape)
    x.call({x.add(rows, x.input(_nibble_rows(m, remainder, tokens))): out})
    return out


def embed_positions(
    m: Assembler, node: EmbedPosition, weights: Weights, chunk: Chunk, context: int
) -> Value:
    table = m.constant(weights.tensor(node.weight)[None, node.offset :][:, :context].float())
    with m.when(m.number("gt", chunk.end, table.shape[1])):
        m.fail()
    return m.cut(table, 1, chunk.start, chunk.end, chunk.positions.shape[0])


def rescore(m: Assembler, logits: Value, hidden: Value, remainder: Quantized) -> Value:
    """Add to the highest logits what the 4-bit head left out of them."""
    vocabulary, width = remainder.values.shape
    flat = m.view(logits, vocabulary)
    best = _highest(m, flat)
    rows = _nibble_rows(m, remainder, best)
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
    candidates = m.view(grid, count)
    scores = m.call("index_select.out", logits, 0, candidates, out=m.tensor(count))
    best = m.tensor(RESCORED, dtype=torch.int64)
    return m.call("index_select.out", candidates, 0, m.topk(scores, RESCORED)[1], out=best)


def _nibble_rows(m: Assembler, table: Quantized, indices: Value, shared: bool = False) -> Value:
    """The kernel reads a byte's high half first. XNNPACK, if it shares the bytes, reads the low."""
    rows, width = table.values.shape
    packed = torch.empty(rows, width // 2, dtype=torch.uint8)
    for at in range(0, rows, ROWS):  # A table for each layer may be gigabytes.
        part = table.rows(slice(at, at + ROWS)).nibbles()
        packed[at : at + ROWS] = part if shared else part << 4 | part >> 4
    out = m.tensor(*indices.shape, width)
    args = (packed, table.scales, None, -8, 7, indices, FLOAT)
    return m.call("quantized_decomposed::embedding_4bit.dtype_out", *args, out=out)
