"""How much KL an error in each layer's output costs, for all layers from one backward pass.

To second order, an output error `e` costs half of `(g·e)²`, where `g` is the gradient of the
log-probability of a token drawn from the model itself.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from edgeproof.process.count import counted
from edgeproof.quantize.backward import frozen_linear
from edgeproof.quantize.coupling import Coupling
from edgeproof.quantize.inventory import Matrix
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.network import Kernels, Network
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import Weights

BLOCK = 128
"""So many neighbouring outputs may be related by a `Coupling`."""
LARGE_VOCABULARY = 100_000
"""Above this, the logits of two rows and their gradients would take too much memory."""


class Sensitivity(Kernels):
    """The original's kernels, which add up the gradients that pass through them."""

    def __init__(self, weights: Weights, tokens: int, embedding_layouts: Iterable[Layout]) -> None:
        super().__init__(weights)
        self.tokens = tokens
        self.row_costs: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        """For each matrix, [rows]: the KL that a squared error of 1 in each output costs."""
        self.embedding_costs = dict.fromkeys(embedding_layouts, 0.0)
        """The KL that the embedding's lookups cost in each layout."""
        self.output_hessians: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        """For each matrix, [blocks, size, size]: how neighbouring outputs act together."""

    def couplings(self) -> dict[str, Coupling]:
        """By name, for the matrices whose rows can make up for each other."""
        found = {name: Coupling.of(blocks) for name, blocks in self.output_hessians.items()}
        return {name: coupling for name, coupling in found.items() if coupling}

    def lookup(self, table: Matrix, tokens: Tensor) -> Tensor:
        rows = super().lookup(table, tokens).requires_grad_()
        if table.is_embedding:
            rows.register_hook(partial(self._add_embedding, rows.detach().flatten(0, -2)))
        return rows

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        y = frozen_linear(x, self.tensor(matrix.weight))
        if y.requires_grad:
            y.register_hook(partial(self._add_layer, matrix))
        return y

    def _add_embedding(self, rows: Tensor, gradient: Tensor) -> None:
        for layout in self.embedding_costs:
            error = round_to(rows, layout).dequantize() - rows
            cost = (gradient.flatten(0, -2) * error).sum(-1).square().sum()
            self.embedding_costs[layout] += float(cost) / (2 * self.tokens)

    def _add_layer(self, matrix: Matrix, gradient: Tensor) -> None:
        name = matrix.name
        gradient = gradient.flatten(0, -2)  # [tokens, rows]
        self.row_costs[name] = self.row_costs[name] + gradient.square().sum(0) / (2 * self.tokens)
        if matrix.is_head:
            return
        # A few tokens have most of the gradient, and would leave too small a sample.
        gradient = gradient / (gradient.norm(dim=-1, keepdim=True).sqrt() + 1e-20)
        blocks = gradient.T.unflatten(0, (-1, math.gcd(matrix.rows, BLOCK)))
        self.output_hessians[name] = self.output_hessians[name] + blocks @ blocks.mT


@torch.enable_grad()
def measure_sensitivity(
    network: Network, rows: Tensor, seed: int, embedding_layouts: Iterable[Layout]
) -> Sensitivity:
    sensitivity = Sensitivity(network.weights, rows.numel(), embedding_layouts)
    generator = torch.Generator().manual_seed(seed)
    for batch in counted(rows.split(1 if network.inventory.vocabulary > LARGE_VOCABULARY else 2)):
        logits = network.logits(batch, sensitivity)
        logits.backward(network.drawn_gradient(logits.detach(), generator))
    return sensitivity
