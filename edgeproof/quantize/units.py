"""Linear layers that read the same input are quantised together.

They share a Hessian and an AWQ scale, and servers such as vLLM fuse them into one matrix.
"""

from collections import Counter
from dataclasses import dataclass

from edgeproof.graph.nodes import Graph, Linear

NARROWEST, FEWEST_ROWS = 32, 16


@dataclass(frozen=True)
class Unit:
    source: str
    """The value that the layers read."""
    start: int
    """The index of its first node."""
    layers: tuple[Linear, ...]
    width: int


def shared_weights(graph: Graph) -> set[str]:
    """Those that several nodes use, such as a tied table. A change for one would reach them all."""
    named = (getattr(node, key, None) for node in graph.nodes for key in ("weight", "bias"))
    return {name for name, uses in Counter(named).items() if name and uses > 1}


def is_quantized(graph: Graph, layer: Linear) -> bool:
    """Routers and gates stay float: they are tiny, and may be used twice."""
    (rows,), (width,) = layer.shape, graph.input_shape(layer)
    small = width < NARROWEST or rows < FEWEST_ROWS or rows * NARROWEST <= width
    uses = sum(each.weight == layer.weight for each in graph.linears)
    return layer is graph.head or (not small and uses == 1)


def units_of(graph: Graph) -> list[Unit]:
    """In order of execution. The last is the head."""
    readers: dict[str, list[Linear]] = {}
    for layer in graph.linears:
        if is_quantized(graph, layer):
            readers.setdefault(layer.inputs[0], []).append(layer)
    places = {node.name: index for index, node in enumerate(graph.nodes)}
    return [
        Unit(source, places[layers[0].name], tuple(layers), graph.by_name[source].shape[0])
        for source, layers in readers.items()
    ]
