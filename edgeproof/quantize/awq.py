"""AWQ: enlarge the weight columns that matter most, and shrink their inputs to match.

Lin et al., arXiv 2306.00978.

The shrinking is folded into whatever makes the input. That is read from the graph, so Gemma's
`1 + w` norms, Cohere's shared norm and grouped-query attention need no rules of their own.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from edgeproof.graph import nodes as n
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, limits, storable
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import Unit

STRENGTHS = (0.0, 0.15, 0.25, 0.35, 0.5)
EVENNESS = (0.0, 0.5, 1.0)
SAMPLE = 512


@dataclass(frozen=True)
class Fold:
    into: n.Norm | n.Linear
    channels: Tensor
    """For each input column, the output of `into` that it is proportional to."""

    def pooled(self, values: Tensor) -> Tensor:
        """The mean over the columns that must share a scale."""
        means = torch.zeros(self.into.shape[-1])
        return means.scatter_reduce(0, self.channels, values, "mean", include_self=False)

    def realised(self, scale: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
        """The scale that is really applied, once the folded norm is rounded for storage."""
        if isinstance(self.into, n.Linear):
            return scale
        gain = weights.tensor(self.into.weight).float() + self.into.offset
        stored = (gain / scale - self.into.offset).to(dtype).float() + self.into.offset
        return torch.where(gain * stored > 0, gain / stored, 1.0)

    def apply(self, scale: Tensor, weights: Weights, layouts: dict[int, Layout]) -> None:
        """Divide the output of `into` by `scale`, which has one entry for each input column."""
        node, own = self.into, self.pooled(scale)
        if node.bias:
            weights.put_tensor(node.bias, weights.tensor(node.bias).float() / own)
        if isinstance(node, n.Norm):
            gain = weights.tensor(node.weight).float() + node.offset
            weights.put_tensor(node.weight, gain / own - node.offset)
        elif matrix := weights.matrix(node.name):
            scales = storable(matrix.scales.float() / own[:, None], layouts[matrix.bits])
            weights.put_matrix(node.name, Quantized(matrix.values, scales, matrix.bits))
        else:
            weights.put_tensor(node.weight, weights.tensor(node.weight).float() / own[:, None])


def find_fold(graph: n.Graph, unit: Unit) -> Fold | None:
    node, channels = graph.by_name[unit.source], torch.arange(unit.width)
    if len(graph.readers(node.name)) != len(unit.layers):
        return None
    while not isinstance(node, n.Norm | n.Linear):
        inputs = [graph.by_name[name] for name in node.inputs]
        if isinstance(node, n.Attention):
            (heads, size), (shared, _) = node.shape, inputs[2].shape
            channels = channels // size // (heads // shared) * size + channels % size
            inputs = inputs[2:]
        elif isinstance(node, n.Mul):
            inputs = [each for each in inputs if isinstance(each, n.Linear)]
        elif not isinstance(node, n.Reshape | n.Scale):
            return None
        if not inputs or len(graph.readers(inputs[0].name)) != 1:
            return None
        node = inputs[0]
    return Fold(node, channels) if len(node.shape) == 1 else None


def search_scale(
    weight: Tensor, importance: Tensor, inputs: Tensor | None, fold: Fold, layout: Layout
) -> Tensor:
    """The scale with the least expected output error.

    Rounding leaves an error of a twelfth of a step squared, so no candidate has to be rounded.
    `inputs` are given where the runtime rounds them to 8 bits, which adds an error of its own.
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
