"""Find the MLPs whose inner values would not fit in a WebGPU buffer at the full context."""

import math

from edgeproof.graph import nodes as n

COLUMNS = 128
"""WebGPU's int8 kernels take widths that are a multiple of this."""


def wide_mlps(graph: n.Graph, stop: int, widest: int) -> dict[n.Linear, set[n.Node]]:
    """Each one's last layer, with the nodes before it whose columns can be computed apart."""

    def behind(name: str) -> set[n.Node]:
        node = graph.by_name[name]
        if isinstance(node, n.Linear):
            return {node}
        shapes = {graph.by_name[each].shape for each in node.inputs if each in graph.by_name}
        if isinstance(node, n.Activation | n.Mul | n.Slice) and list(map(len, shapes)) == [1]:
            before = [behind(each) for each in node.inputs]
            return {node}.union(*before) if all(before) else set()
        return set()

    found = {}
    for last in graph.nodes[:stop]:
        if isinstance(last, n.Linear):
            inner = behind(last.inputs[0])
            readers = {reader for node in inner for reader in graph.readers(node.name)}
            if any(node.shape[0] > widest for node in inner) and readers <= inner | {last}:
                found[last] = inner
    return found


def spans(width: int, widest: int, group: int) -> list[slice]:
    """Runs of columns that hold whole groups."""
    unit = math.lcm(COLUMNS, group)
    step = max(1, widest // unit) * unit
    return [slice(start, min(start + step, width)) for start in range(0, width, step)]
