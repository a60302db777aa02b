"""Run a quantised model in torch, as its runtime would, without lowering it."""

from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear
from edgeproof.checks.divergence import compare, summary
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Embed, Graph, Linear
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import Quantized, round_activations
from edgeproof.quantize.store import REMAINDER, RESCORED, Weights, table_name

BATCH = 8


def activations(x: Tensor, scheme: Scheme) -> Tensor:
    return round_activations(x, scheme.activation_group) if scheme.int8_activations else x


def multiply(x: Tensor, matrix: Quantized) -> Tensor:
    y = x.new_empty(*x.shape[:-1], len(matrix.values))
    for out, part in zip(y.split(ROWS, -1), matrix.parts(), strict=True):
        out.copy_(linear(x, part.dequantize()))
    return y


class Simulation(Evaluator):
    def __init__(self, graph: Graph, weights: Weights, scheme: Scheme) -> None:
        super().__init__(graph, weights.tensor)
        self.weights, self.scheme, self.head = weights, scheme, graph.head

    def embed(self, node: Embed, tokens: Tensor) -> Tensor:
        name = table_name(self.graph, node)
        if (table := self.weights.matrix(name)) is None:
            return super().embed(node, tokens)
        rows = table.rows(tokens).dequantize()
        if name == self.head.name and (remainder := self.weights.matrix(REMAINDER)):
            rows += remainder.rows(tokens).dequantize()
        return rows if (gain := self.weights.gain(name)) is None else rotate(rows) * gain

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        if (matrix := self.weights.matrix(node.name)) is None:
            return super().linear(node, x)
        if (gain := self.weights.gain(node.name)) is not None:
            x = rotate(x * gain)
        y = multiply(activations(x, self.scheme), matrix)
        if node is self.head and (remainder := self.weights.matrix(REMAINDER)):
            best = y.topk(min(RESCORED, y.shape[-1])).indices  # [B, S, RESCORED]
            y.scatter_add_(-1, best, (remainder.rows(best).dequantize() @ x[..., None])[..., 0])
        return y


def head_inputs(model: Evaluator, rows: Tensor) -> Tensor:
    """[rows, tokens, width], far smaller than the logits."""
    values, graph = {"tokens": rows}, model.graph
    model.advance(values, 0, graph.nodes.index(graph.head))
    return values[graph.head.inputs[0]]


def logits_from(model: Evaluator, inputs: Tensor) -> Tensor:
    values, graph = {model.graph.head.inputs[0]: inputs}, model.graph
    model.advance(values, graph.nodes.index(graph.head), None)
    return values[graph.nodes[-1].name]


def simulate(graph: Graph, weights: Weights, scheme: Scheme, rows: Tensor) -> dict[str, float]:
    """The summary of how far it is from the source."""
    models, scores = (Evaluator(graph, weights.source), Simulation(graph, weights, scheme)), []
    for batch in rows.split(BATCH):
        for inputs in zip(*(head_inputs(model, batch).split(1) for model in models), strict=True):
            logits = (logits_from(*pair)[0].cpu() for pair in zip(models, inputs, strict=True))
            scores += [compare(p, q, 0, None) for p, q in zip(*logits, strict=True)]
    return summary(scores)
