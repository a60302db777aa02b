"""Linear layers that read the same input are quantised together, and always share their bits.

They share a Hessian and an AWQ scale, and servers such as vLLM fuse them into one matrix.
"""

from dataclasses import dataclass

from edgeproof.graph.nodes import Graph, Linear


@dataclass(frozen=True)
class Unit:
    source: str
    """The value that the layers read."""
    start: int
    """The index of its first node."""
    layers: tuple[Linear, ...]
    width: int

    @property
    def rows(self) -> list[int]:
        return [layer.shape[0] for layer in self.layers]

    @property
    def size(self) -> int:
        return self.width * sum(self.rows)


def units_of(graph: Graph) -> list[Unit]:
    """In order of execution. The last is the head."""
    readers: dict[str, list[Linear]] = {}
    for layer in graph.linears:
        readers.setdefault(layer.inputs[0], []).append(layer)
    return [
        Unit(source, graph.nodes.index(layers[0]), tuple(layers), graph.by_name[source].shape[0])
        for source, layers in readers.items()
    ]
