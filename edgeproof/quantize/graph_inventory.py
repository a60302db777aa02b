"""The matrices of a model that has a graph."""

from collections import Counter

from edgeproof.graph.nodes import Convolve, Embed, EmbedPosition, Graph, Linear, Norm
from edgeproof.quantize.inventory import Inventory, Matrix, Part, Unit
from edgeproof.quantize.store import EMBEDDING


def matrices_of(graph: Graph) -> dict[str, Matrix]:
    """The matrix of each table and linear layer, by its node's name."""
    matrices = {}
    for layer in graph.linears:
        (width,) = graph.input_shape(layer)
        part = Part.BLOCKS
        if layer is graph.head:
            part = Part.TIED if graph.tied else Part.HEAD
        matrices[layer.name] = Matrix(layer.name, layer.weight, layer.shape[0], width, part)
    for table in graph.tables:
        if table is not graph.embedding:
            matrices[table.name] = _table(table.name, table, Part.OTHER_TABLES)
        elif graph.tied:
            matrices[table.name] = matrices[graph.head.name]
        else:
            matrices[table.name] = _table(EMBEDDING, table, Part.EMBEDDING)
    return matrices


def inventory_of(graph: Graph) -> Inventory:
    matrices = matrices_of(graph)
    uses = Counter(layer.weight for layer in graph.linears)
    by_input: dict[str, list[Matrix]] = {}
    unquantized = []
    for layer in graph.linears[:-1]:
        matrix = matrices[layer.name]
        if matrix.is_tiny or uses[layer.weight] > 1:
            unquantized.append(matrix)
        else:
            by_input.setdefault(layer.inputs[0], []).append(matrix)
    tables = [matrices[node.name] for node in (*graph.tables, graph.head)]
    return Inventory(
        units=tuple(Unit(tuple(readers)) for readers in by_input.values()),
        tables=tuple(dict.fromkeys(tables)),
        unquantized=tuple(unquantized),
        floats=_count_floats(graph),
        nodes=len(graph.nodes),
        vocabulary=graph.vocabulary,
    )


def _table(name: str, node: Embed, part: Part) -> Matrix:
    return Matrix(name, node.weight, node.rows, node.shape[0], part)


def _count_floats(graph: Graph) -> int:
    count = 0
    for node in graph.nodes:
        width = node.shape[-1]
        if isinstance(node, Linear | Norm | Convolve) and node.bias:
            count += width
        if isinstance(node, Norm):
            count += width
        elif isinstance(node, Convolve):
            count += width * node.taps
        elif isinstance(node, EmbedPosition):
            count += width * node.rows
    return count
