"""The two small models through which a token reaches a decoder that has a table for each layer.

Such tables are most of a file, and the engine keeps them mapped on the CPU if they have a section
of their own. It then gives the decoder floats and no tokens. So that a tied embedding need not be
stored again, those floats are the token's digits.
"""

import torch

from edgeproof.formats.litertlm.writing.matrices import Matrices
from edgeproof.formats.litertlm.writing.subgraph import FLOAT, INT, Subgraph, Value
from edgeproof.formats.litertlm.writing.tflite import Model
from edgeproof.graph import nodes as n
from edgeproof.quantize.graph_inventory import matrices_of
from edgeproof.quantize.store import Weights

BASE = 256
"""Each digit is exact in fp16."""
PLACES = [BASE**power for power in range(4)]


def layer_tables(graph: n.Graph) -> list[n.Embed]:
    return graph.tables[1:]


def embedder() -> Model:
    g = Subgraph(Model(), "embedder")
    token = g.reshape(g.input("token_ids", (1, 1), INT), 1, 1, 1)
    digits = g.binary("FLOOR_MOD", g.binary("FLOOR_DIV", token, PLACES), BASE)
    g.publish({"embeddings": g.cast(digits, FLOAT)})
    return g.model


def tokens_in(g: Subgraph, count: int) -> Value:
    """The decoder's tokens, [count], from their digits."""
    digits = g.cast(g.input("embeddings", (1, count, len(PLACES))), INT)
    tokens = g.slice(digits, 0, 1)
    for at, place in enumerate(PLACES[1:], 1):
        tokens = g.add(tokens, g.mul(g.slice(digits, at, 1), place))
    return g.reshape(tokens, count)


def per_layer_embedder(graph: n.Graph, weights: Weights) -> Model:
    """A token's rows of the layers' tables, side by side."""
    g = Subgraph(Model(), "per_layer_embedder")
    matrices = Matrices(g.model, weights)
    by_node = matrices_of(graph)
    token = g.reshape(g.input("token_ids", (1, 1), INT), 1)
    rows = []
    for table in layer_tables(graph):
        known = g.mul(token, g.cast(g.binary("LESS", token, table.rows), INT))
        rows.append(g.look_up(matrices.tensor(g, [by_node[table.name]]), known))
    joined = g.concat(rows)
    g.publish({"embeddings": g.reshape(joined, 1, 1, *joined.shape)})
    return g.model


def rows_in(g: Subgraph, graph: n.Graph, table: n.Embed, count: int) -> Value:
    """The decoder's rows of one of those tables, [1, count, width]."""
    tables = layer_tables(graph)
    edges = torch.tensor([0, *(each.shape[0] for each in tables)]).cumsum(0).tolist()
    joined = g.input("per_layer_embeddings", (1, count, 1, edges[-1]))
    rows = g.slice(joined, edges[tables.index(table)], table.shape[0])
    return g.reshape(rows, 1, count, *table.shape)
