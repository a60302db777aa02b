"""AWQ: enlarge the weight columns that matter most, and shrink their inputs to match.

Lin et al., arXiv 2306.00978.

The shrinking is folded into whatever makes the input. That is read from the graph, so Gemma's
`1 + w` norms, Cohere's shared norm and grouped-query attention need no rules of their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from edgeproof.graph import nodes as n
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, limits, storable
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import Unit, shared_weights

STRENGTHS = (0.0, 0.15, 0.25, 0.35, 0.5)
EVENNESS = (0.0, 0.5, 1.0)
SAMPLE = 512


@dataclass(frozen=True)
class Fold:
    into: n.Norm | n.Linear
    weight: str
    channels: Tensor
    """For each input column, the output of `into` that it is proportional to."""
    floats: tuple[n.Linear, ...]
    """The layers that read the same input and are not quantised."""

    def pooled(self, values: Tensor) -> Tensor:
        """The mean over the columns that must share a scale."""
        means = torch.zeros(self.into.shape[-1])
        return means.scatter_reduce(0, self.channels, values, "mean", include_self=False)

    def realised(self, scale: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
        """The scale that is really applied, once the folded norm is rounded for storage."""
        if isinstance(self.into, n.Linear):
            return scale
        gain = weights.tensor(self.weight).float() + self.into.offset
        stored = (gain / scale - self.into.offset).to(dtype).float() + self.into.offset
        return torch.where(gain * stored > 0, gain / stored, 1.0)

    def apply(self, scale: Tensor, weights: Weights, layouts: Mapping[str, Layout]) -> None:
        """Divide the output of `into` by `scale`, which has one entry for each input column."""
        node, own = self.into, self.pooled(scale)
        for layer in self.floats:
            weights.put_tensor(layer.weight, weights.tensor(layer.weight).float() * scale)
        if node.bias:
            weights.put_tensor(node.bias, weights.tensor(node.bias).float() / own)
        if isinstance(node, n.Norm):
            gain = weights.tensor(self.weight).float() + node.offset
            weights.put_tensor(self.weight, gain / own - node.offset)
        elif matrix := weights.matrix(node.name):
            scales = storable(matrix.scales.float() / own[:, None], layouts[node.name])
            weights.put_matrix(node.name, Quantized(matrix.values, scales, matrix.bits))
        else:
            weights.put_tensor(self.weight, weights.tensor(self.weight).float() / own[:, None])


def find_fold(graph: n.Graph, unit: Unit) -> Fold | None:
    node, channels = graph.by_name[unit.source], torch.arange(unit.width)
    readers, shared = graph.readers(node.name), shared_weights(graph)
    layers = [each for each in readers if isinstance(each, n.Linear) and each.weight not in shared]
    if layers != readers:
        return None
    while not isinstance(node, n.Norm | n.Linear):
        if not isinstance(node, n.Attention | n.Mul | n.Reshape | n.Scale):
            return None
        inputs = [graph.by_name[name] for name in node.inputs]
        if isinstance(node, n.Attention):
            (heads, size), (owners, _) = node.shape, inputs[2].shape
            channels = channels // size // (heads // owners) * size + channels % size
            inputs = inputs[2:]
        elif isinstance(node, n.Mul):
            inputs = [x for x in inputs if isinstance(x, n.Linear) and x.shape == node.shape]
        name = inputs[0].name if inputs else ""
        if node.inputs.count(name) != 1 or len(graph.readers(name)) != 1:
            return None
        node = inputs[0]
    if len(node.shape) != 1 or not node.weight or {node.weight, node.bias} & shared:
        return None
    floats = tuple(layer for layer in layers if layer not in unit.layers)
    return Fold(node, node.weight, channels, floats)


def search_scale(
    weight: Tensor, importance: Tensor, inputs: Tensor | None, fold: Fold, layout: Layout
) -> Tensor:
    """The scale with the least expected output error.

    Rounding leaves an error of a twelfth of a step squared, so no candidate has to be rounded.
    `inputs` are given where the runtime rounds whole tokens to 8 bits, which adds an error too.
    """
    rows = weight[:: len(weight) // SAMPLE + 1].float()
    spread = fold.pooled(rows.square().mean(0))[fold.channels].sqrt()
    energy = fold.pooled(importance)[fold.channels]
    group, (low, high) = layout.group_for(len(energy)), limits(layout.bits)

    def candidate(strength: float, evenness: float) -> Tensor:
        log = strength * energy.clamp(min=1e-20).log() - evenness * spread.clamp(min=1e-20).log()
        return (log - log.median()).clamp(-2.5, 3.5).exp()

    def error(scale: Tensor) -> float:
        scaled = rows * scale
        steps = 2 * scaled.abs().unflatten(1, (-1, group)).amax(-1) / (high - low)
        total = steps.square().sum(0) @ (importance / scale.square()).view(-1, group).sum(-1)
        if inputs is not None:
            least, most = (inputs / scale).aminmax(dim=-1)
            total += ((most - least) / 255).square().mean() * scaled.square().sum()
        return float(total)

    return min((candidate(*powers) for powers in product(STRENGTHS, EVENNESS)), key=error)
