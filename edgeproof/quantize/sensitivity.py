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

from edgeproof.checkpoint.sampling import draw
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Embed, Graph, Linear
from edgeproof.quantize.backward import frozen
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.outputs import Coupling
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import Weights

BLOCK = 128


class Sensitivity(Evaluator):
    def __init__(self, graph: Graph, weights: Weights, tables: Iterable[Layout]) -> None:
        super().__init__(graph, weights.source)
        self.head, self.embedding, self.count = graph.head, graph.embedding, 0
        self.rows: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
        """For each output of a layer, the KL that a squared error of 1 in it costs."""
        self.table = dict.fromkeys(tables, 0.0)
        """The KL that the embedding costs in each layout."""
        self.blocks: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    @torch.enable_grad()
    def measure(self, rows: Tensor, seed: int) -> "Sensitivity":
        generator, self.count = torch.Generator().manual_seed(seed), rows.numel()
        for row in rows.split(1 if self.graph.vocabulary > 100_000 else 2):
            logits = self.run(row)
            with torch.no_grad():
                flat = logits.flatten(0, 1)
                drawn = draw(flat, generator)
                gradient = flat.softmax(-1)
                gradient[torch.arange(len(drawn)), drawn] -= 1
            logits.backward(gradient.view_as(logits))
        return self

    def couplings(self) -> dict[str, Coupling]:
        return {name: found for name, each in self.blocks.items() if (found := Coupling.of(each))}

    def embed(self, node: Embed, tokens: Tensor) -> Tensor:
        rows = super().embed(node, tokens).requires_grad_()
        if node is self.embedding:
            rows.register_hook(partial(self._note_table, rows.detach().flatten(0, 1)))
        return rows

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        y = frozen(x, self.weight(node.weight))
        if y.requires_grad:
            y.register_hook(partial(self._note_layer, node))
        return y

    def _note_table(self, rows: Tensor, gradient: Tensor) -> None:
        for layout in self.table:
            miss = round_to(rows, layout).dequantize() - rows
            cost = (gradient.flatten(0, 1) * miss).sum(-1).square().sum()
            self.table[layout] += float(cost) / (2 * self.count)

    def _note_layer(self, node: Linear, gradient: Tensor) -> None:
        flat = gradient.flatten(0, 1)
        self.rows[node.name] = self.rows[node.name] + flat.square().sum(0) / (2 * self.count)
        if node is not self.head:
            # A few tokens have most of the gradient, and would leave too small a sample.
            flat = flat / (flat.norm(dim=-1, keepdim=True).sqrt() + 1e-20)
            blocks = flat.T.unflatten(0, (-1, math.gcd(node.shape[0], BLOCK)))
            self.blocks[node.name] = self.blocks[node.name] + blocks @ blocks.mT
