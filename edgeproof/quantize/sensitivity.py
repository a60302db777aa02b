"""How much KL each layer's rounding costs, for all layers from one backward pass.

To second order, an output error `e` costs half of `(g·e)²`, where `g` is the gradient of the
log-probability of a token drawn from the model itself.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear, widened_matmul
from edgeproof.checkpoint.sampling import draw
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Embed, Graph, Linear
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import Weights


class Watched(torch.autograd.Function):
    """A linear layer that keeps no fp32 copy of its weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probe: "Probe", node: Linear) -> Tensor:
        ctx.save_for_backward(x)
        ctx.probe, ctx.node = probe, node
        return widened_matmul(x, probe.weight(node.weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weight = ctx.probe.weight(ctx.node.weight)
        if ctx.node is not ctx.probe.head:
            miss = round_to(weight, ctx.probe.layout).dequantize() - weight
            cost = (gradient * linear(ctx.saved_tensors[0], miss)).square().sum() / 2
            ctx.probe.costs[ctx.node.name] += float(cost)
        parts = zip(gradient.split(ROWS, -1), weight.split(ROWS), strict=True)
        return sum(part @ rows.float() for part, rows in parts), None, None


class Probe(Evaluator):
    def __init__(self, graph: Graph, weights: Weights, layout: Layout) -> None:
        super().__init__(graph, weights.source)
        self.layout, self.head = layout, graph.head
        self.costs: dict[str, float] = defaultdict(float)

    def embed(self, node: Embed, tokens: Tensor) -> Tensor:
        return super().embed(node, tokens).requires_grad_()

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        y: Tensor = Watched.apply(x, self, node)
        return y


@torch.enable_grad()
def sensitivities(
    graph: Graph, weights: Weights, layout: Layout, rows: Tensor, seed: int
) -> dict[str, float]:
    probe, generator = Probe(graph, weights, layout), torch.Generator().manual_seed(seed)
    for row in rows.split(1 if graph.vocabulary > 100_000 else 2):
        logits = probe.run(row)
        with torch.no_grad():
            flat = logits.flatten(0, 1)
            drawn = draw(flat, generator)
            gradient = flat.softmax(-1)
            gradient[torch.arange(len(drawn)), drawn] -= 1
        logits.backward(gradient.view_as(logits))
    return {name: cost / rows.numel() for name, cost in probe.costs.items()}
