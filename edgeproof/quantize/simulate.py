"""Run a quantised model in torch, as its runtime would, without lowering it."""

from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear
from edgeproof.checks.divergence import compare, summary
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


def simulate(graph: Graph, weights: Weights, scheme: Scheme, rows: Tensor) -> dict[str, float]:
    """The summary of how far it is from the source."""
    original, simulated = Evaluator(graph, weights.source), Simulation(graph, weights, scheme)
    pairs = (zip(original.run(row)[0], simulated.run(row)[0], strict=True) for row in rows.split(1))
    return summary([compare(p, q, 0, None) for row in pairs for p, q in row])
