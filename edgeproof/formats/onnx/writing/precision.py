"""Choose the nodes that can compute in fp16, from the ranges that they reach in fp32."""

from edgeproof.formats.interface import Export
from edgeproof.formats.ranges import nodes_in_range
from edgeproof.graph import nodes as n


def half_nodes(export: Export) -> set[str]:
    return nodes_in_range(export) - {node.name for node in export.graph.nodes if _needs_fp32(node)}


def _needs_fp32(node: n.Node) -> bool:
    """A state adds up its rounding errors, and the others meet values too small for fp16."""
    if isinstance(node, n.Activation):
        return node.kind in ("softplus", "square", "sqrt", "rsqrt")
    return isinstance(node, n.Convolve | n.DeltaRule | n.Mean | n.Div | n.Clamp)
