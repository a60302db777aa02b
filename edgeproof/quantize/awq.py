"""AWQ: enlarge the weight columns that matter most, and shrink their inputs to match.

Lin et al., arXiv 2306.00978.

The shrinking is folded into whatever makes the input. That is read from the graph, so Gemma's
`1 + w` norms, Cohere's shared norm and grouped-query attention need no rules of their own.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from edgeproof.graph import nodes as n
from edgeproof.quantize.inventory import Unit
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.scales import integer_range
from edgeproof.quantize.store import Weights

INPUT_POWERS = (0.0, 0.15, 0.25, 0.35, 0.5)
WEIGHT_POWERS = (0.0, 0.5, 1.0)
"""A candidate scale is the inputs' energy to one power, over the weights' size to another."""
SAMPLE = 512
"""So many rows of weights, and so many tokens, stand for the rest in the search."""


@dataclass(frozen=True)
class Fold:
    """The layer that can divide a unit's input, by having its own weights divided."""

    into: n.Norm | n.Linear
    weight: str
    channels: Tensor
    """[width]: for each input column, the output of `into` that it is proportional to."""
    unquantized: tuple[n.Linear, ...]
    """The other layers that read the input, whose weights must be multiplied to match."""

    def pooled(self, values: Tensor) -> Tensor:
        """The mean over the columns that must share a scale: [width] -> [outputs of `into`]."""
        means = torch.zeros(self.into.shape[-1])
        return means.scatter_reduce(0, self.channels, values, "mean", include_self=False)

    def realised(self, scale: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
        """The scale that is really applied once the folded norm is rounded to `dtype`, [width]."""
        if isinstance(self.into, n.Linear):
            return scale
        offset = self.into.offset
        gain = weights.tensor(self.weight).float() + offset
        stored = (gain / scale - offset).to(dtype).float() + offset
        return torch.where(gain * stored > 0, gain / stored, 1.0)

    def apply(self, scale: Tensor, weights: Weights) -> None:
        """Divide the output of `into` by `scale`, [width]."""
        node = self.into
        divisor = self.pooled(scale)
        for layer in self.unquantized:
            weights.put_tensor(layer.weight, weights.tensor(layer.weight).float() * scale)
        if node.bias:
            weights.put_tensor(node.bias, weights.tensor(node.bias).float() / divisor)
        if isinstance(node, n.Norm):
            gain = weights.tensor(self.weight).float() + node.offset
            weights.put_tensor(self.weight, gain / divisor - node.offset)
            return
        matrix = weights.matrix(node.name)
        if matrix:
            weights.put_matrix(node.name, matrix.divided(divisor))
        else:
            weights.put_tensor(self.weight, weights.tensor(self.weight).float() / divisor[:, None])


def shared_weights(graph: n.Graph) -> set[str]:
    """Those that several nodes use, such as a tied table. A change for one would reach them all."""
    names = (getattr(node, key, None) for node in graph.nodes for key in ("weight", "bias"))
    return {name for name, uses in Counter(names).items() if name and uses > 1}


def find_fold(graph: n.Graph, unit: Unit) -> Fold | None:
    """Walk back from a unit's input to a norm or linear layer, through what keeps proportions."""
    node = graph.by_name[graph.by_name[unit.first.name].inputs[0]]
    shared = shared_weights(graph)
    readers = graph.readers(node.name)
    layers = [each for each in readers if isinstance(each, n.Linear) and each.weight not in shared]
    if layers != readers:
        return None
    channels = torch.arange(unit.width)
    while not isinstance(node, n.Norm | n.Linear):
        source = _proportional_input(graph, node)
        if source is None:
            return None
        if isinstance(node, n.Attention):
            channels = _value_channels(channels, node, value_heads=source.shape[0])
        node = source
    if len(node.shape) != 1 or not node.weight or {node.weight, node.bias} & shared:
        return None
    in_unit = {matrix.name for matrix in unit.matrices}
    unquantized = tuple(layer for layer in layers if layer.name not in in_unit)
    return Fold(node, node.weight, channels, unquantized)


def _proportional_input(graph: n.Graph, node: n.Node) -> n.Node | None:
    """The input that the node's output is proportional to, if nothing else reads it."""
    if not isinstance(node, n.Attention | n.Mul | n.Reshape | n.Scale):
        return None
    inputs = [graph.by_name[name] for name in node.inputs]
    if isinstance(node, n.Attention):
        inputs = inputs[2:]  # The values.
    elif isinstance(node, n.Mul):
        inputs = [x for x in inputs if isinstance(x, n.Linear) and x.shape == node.shape]
    if not inputs:
        return None
    source = inputs[0]
    read_once = node.inputs.count(source.name) == 1 and len(graph.readers(source.name)) == 1
    return source if read_once else None


def _value_channels(channels: Tensor, attention: n.Attention, value_heads: int) -> Tensor:
    """The value that each of an attention's outputs comes from. Query heads may share one."""
    heads, size = attention.shape
    value_head = channels // size // (heads // value_heads)
    return value_head * size + channels % size


def search_scale(
    weight: Tensor, importance: Tensor, inputs: Tensor | None, fold: Fold, layout: Layout
) -> Tensor:
    """The scale with the least expected output error, [width].

    Rounding leaves an error of a twelfth of a step squared, so no candidate has to be rounded.
    `inputs` are given where the runtime rounds whole tokens to 8 bits, which adds an error too.
    """
    rows = weight[:: len(weight) // SAMPLE + 1].float()
    log_size = fold.pooled(rows.square().mean(0))[fold.channels].sqrt().clamp(min=1e-20).log()
    log_energy = fold.pooled(importance)[fold.channels].clamp(min=1e-20).log()
    group = layout.group_for(weight.shape[1])
    low, high = integer_range(layout.bits)

    def candidate(input_power: float, weight_power: float) -> Tensor:
        log = input_power * log_energy - weight_power * log_size
        return (log - log.median()).clamp(-2.5, 3.5).exp()

    def error(scale: Tensor) -> float:
        scaled = rows * scale
        steps = 2 * scaled.abs().unflatten(1, (-1, group)).amax(-1) / (high - low)
        total = steps.square().sum(0) @ (importance / scale.square()).view(-1, group).sum(-1)
        if inputs is not None:
            least, most = (inputs / scale).aminmax(dim=-1)
            total += ((most - least) / 255).square().mean() * scaled.square().sum()
        return float(total)

    return min((candidate(*powers) for powers in product(INPUT_POWERS, WEIGHT_POWERS)), key=error)
