"""Run a quantised model in torch, as its runtime would, without lowering it."""

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Embed, Graph, Linear
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.rounding import Quantized, round_activations
from edgeproof.quantize.store import EMBEDDING, REMAINDER, RESCORED, Weights


def multiply(x: Tensor, matrix: Quantized, int8_activations: bool) -> Tensor:
    x = round_activations(x) if int8_activations else x
    y = x.new_empty(*x.shape[:-1], len(matrix.values))
    for part in (slice(at, at + ROWS) for at in range(0, len(matrix.values), ROWS)):
        y[..., part] = linear(x, matrix.rows(part).dequantize())
    return y


class Simulation(Evaluator):
    def __init__(self, graph: Graph, weights: Weights, scheme: Scheme) -> None:
        super().__init__(graph, weights.tensor)
        self.weights, self.scheme = weights, scheme

    def embed(self, node: Embed, tokens: Tensor) -> Tensor:
        table = self.weights.matrix(self.graph.head.name if self.graph.tied else EMBEDDING)
        if table is None:
            return super().embed(node, tokens)
        rows, remainder = table.rows(tokens).dequantize(), self.weights.matrix(REMAINDER)
        return rows + remainder.rows(tokens).dequantize() if remainder and self.graph.tied else rows

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        matrix = self.weights.matrix(node.name)
        if matrix is None:
            return super().linear(node, x)
        y = multiply(x, matrix, self.scheme.int8_activations)
        if node is self.graph.head and (remainder := self.weights.matrix(REMAINDER)):
            best = y.topk(min(RESCORED, y.shape[-1])).indices  # [B, S, RESCORED]
            y.scatter_add_(-1, best, (remainder.rows(best).dequantize() @ x[..., None])[..., 0])
        return y


def divergence(graph: Graph, weights: Weights, scheme: Scheme, rows: Tensor) -> tuple[float, float]:
    """Mean KL from the source, and top-1 agreement."""
    original, simulated = Evaluator(graph, weights.source), Simulation(graph, weights, scheme)
    kl, same = [], []
    for row in rows.split(1):
        logits = [each.run(row)[0] for each in (original, simulated)]
        for expected, actual in zip(*(each.split(8) for each in logits), strict=True):
            p, q = expected.log_softmax(-1), actual.log_softmax(-1)
            kl.append((p.exp() * (p - q)).sum(-1))
            same.append(torch.from_numpy(p.numpy().argmax(-1) == q.numpy().argmax(-1)))
    return float(torch.cat(kl).mean()), float(torch.cat(same).float().mean())
