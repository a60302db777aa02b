"""The vocabulary's tables: the embedding, and a head that may work in two stages."""

import math

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.plain import as_quantized, rotated
from edgeproof.formats.executorch.writing.ring import Chunk
from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.graph.nodes import Embed, EmbedPosition, Graph
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.store import EMBEDDING, REMAINDER, RESCORED, Weights

FLOAT = 6
"""The ScalarType of fp32."""


def embed(m: Assembler, graph: Graph, node: Embed, weights: Weights, tokens: Value) -> Value:
    if node.rows < graph.embedding.rows:
        inside = m.tensor(*tokens.shape, dtype=torch.bool)
        m.call("lt.Scalar_out", tokens, node.rows, out=inside)
        known = m.tensor(*tokens.shape, dtype=torch.int64)
        tokens = m.call("where.self_out", inside, tokens, torch.tensor([0]), out=known)
    main = node is graph.embedding
    head = weights.matrix(graph.head.name) if main and graph.tied else None
    if head:
        return _head_rows(m, head, weights.matrix(REMAINDER), weights.gain(graph.head.name), tokens)
    table = weights.matrix(EMBEDDING if main else node.name)
    if table:
        return rows_of(m, table, tokens)
    floats = weights.tensor(node.weight).float()
    out = m.tensor(*tokens.shape, *node.shape)
    return m.call("embedding.out", floats, tokens, -1, False, False, out=out)


def _head_rows(
    m: Assembler, head: Quantized, remainder: Quantized | None, gain: Tensor | None, tokens: Value
) -> Value:
    rows = rows_of(m, head, tokens, shared=True)
    if remainder is None and gain is None:
        return rows
    x = Subgraph(m)
    out = m.tensor(*rows.shape)
    y = x.input(rows)
    if remainder:
        # The head's bytes are in XNNPACK's order, so its rows come out with neighbours swapped.
        pairs = x.reshape(y, (1, math.prod(out.shape) // 2, 2))
        y = x.reshape(x.linear(pairs, torch.eye(2).flip(0)), out.shape)
        y = x.add(y, x.input(rows_of(m, remainder, tokens)))
    x.call({y if gain is None else x.mul(rotated(x, y), x.constant(gain)): out})
    return out


def embed_positions(
    m: Assembler, node: EmbedPosition, weights: Weights, chunk: Chunk, context: int
) -> Value:
    table = m.constant(weights.tensor(node.weight)[None, node.offset :][:, :context].float())
    with m.when(m.number("gt", chunk.end, table.shape[1])):
        m.fail()
    return m.cut(table, 1, chunk.start, chunk.end, chunk.positions.shape[0])


def rescore(
    m: Assembler, logits: Value, hidden: Value, remainder: Quantized, gain: Tensor | None
) -> Value:
    """Add to the highest logits what the 4-bit head left out of them."""
    vocabulary, width = remainder.values.shape
    if gain is not None:
        x = Subgraph(m)
        y = as_quantized(x, x.input(hidden), gain)
        hidden = m.tensor(*hidden.shape)
        x.call({y: hidden})
    flat = m.view(logits, vocabulary)
    best = _highest(m, flat)
    rows = rows_of(m, remainder, best)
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
    x = Subgraph(m)
    maxima = m.tensor(columns)
    y = x.input(logits)
    while (half := x.shape(y)[0] // 2) >= columns:
        y = x.binary("Maximum", x.slice(y, 0, half), x.slice(y, half, half))
    x.call({y: maxima})
    count = rows * RESCORED
    starts = torch.arange(rows)[:, None] * columns
    grid = m.tensor(rows, RESCORED, dtype=torch.int64)
    m.call("add.out", starts, m.topk(maxima, RESCORED)[1], 1, out=grid)
    candidates = m.view(grid, count)
    scores = m.call("index_select.out", logits, 0, candidates, out=m.tensor(count))
    best = m.tensor(RESCORED, dtype=torch.int64)
    return m.call("index_select.out", candidates, 0, m.topk(scores, RESCORED)[1], out=best)


def rows_of(m: Assembler, table: Quantized, indices: Value, shared: bool = False) -> Value:
    """The kernel reads a byte's high half first. XNNPACK, if it shares the bytes, reads the low."""
    rows, width = table.values.shape
    out = m.tensor(*indices.shape, width)
    if table.bits == 8:
        whole = (table.values, table.scales.flatten(), None, -128, 127, indices)
        return m.call("quantized_decomposed::embedding_byte.out", *whole, out=out)
    packed = torch.empty(rows, width // 2, dtype=torch.uint8)
    for at in range(0, rows, ROWS):  # A table for each layer may be gigabytes.
        part = table.rows(slice(at, at + ROWS)).nibbles()
        packed[at : at + ROWS] = part if shared else part << 4 | part >> 4
    args = (packed, table.scales, None, -8, 7, indices, FLOAT)
    return m.call("quantized_decomposed::embedding_4bit.dtype_out", *args, out=out)
