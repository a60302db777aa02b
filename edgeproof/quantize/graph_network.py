"""The direct route's model, as the quantiser runs it."""

from collections.abc import Iterator

from torch import Tensor

from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Add, Embed, EmbedPosition, Graph, Linear
from edgeproof.quantize.awq import Fold, find_fold
from edgeproof.quantize.graph_inventory import inventory_of, matrices_of
from edgeproof.quantize.inventory import Unit
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.network import ForwardPass, Kernels, Network
from edgeproof.quantize.simulate import QuantizedKernels
from edgeproof.quantize.store import Weights

BATCH = 8


class KernelEvaluator(Evaluator):
    """Runs a graph with the given kernels."""

    def __init__(self, graph: Graph, kernels: Kernels) -> None:
        super().__init__(graph, kernels.tensor)
        self.kernels = kernels
        self.matrices = matrices_of(graph)

    def embed(self, node: Embed, tokens: Tensor) -> Tensor:
        return self.kernels.lookup(self.matrices[node.name], tokens)

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        return self.kernels.linear(self.matrices[node.name], x)


class Simulation(KernelEvaluator):
    """Runs a quantised graph as its runtime would."""

    def __init__(self, graph: Graph, weights: Weights, scheme: Scheme) -> None:
        super().__init__(graph, QuantizedKernels(weights, scheme))


class GraphPass(ForwardPass):
    def __init__(self, evaluator: Evaluator, tokens: Tensor) -> None:
        self.evaluator = evaluator
        self.values = {"tokens": tokens}
        self.next_node = 0

    def input_of(self, unit: Unit) -> Tensor:
        graph = self.evaluator.graph
        layer = graph.by_name[unit.first.name]
        stop = next(index for index, node in enumerate(graph.nodes) if node is layer)
        self.evaluator.advance(self.values, self.next_node, stop)
        self.next_node = stop
        return self.values[layer.inputs[0]]

    def residual_of(self, unit: Unit) -> Tensor | None:
        if len(unit.matrices) > 1 or unit.widens:
            return None
        match self.evaluator.graph.readers(unit.first.name):
            case [Add(inputs=names)]:
                return next((self.values[name] for name in names if name in self.values), None)
        return None

    def close(self) -> None:
        self.values.clear()


class GraphNetwork(Network):
    def __init__(self, graph: Graph, weights: Weights, scheme: Scheme) -> None:
        super().__init__(inventory_of(graph), weights, scheme)
        self.graph = spread_positions(graph)

    def logits(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        return KernelEvaluator(self.graph, kernels).run(tokens)

    def logits_by_row(self, tokens: Tensor, kernels: Kernels) -> Iterator[Tensor]:
        evaluator = KernelEvaluator(self.graph, kernels)
        for batch in tokens.split(BATCH):
            for inputs in head_inputs(evaluator, batch).split(1):
                yield logits_from(evaluator, inputs)[0]

    def start(self, tokens: Tensor, kernels: Kernels) -> ForwardPass:
        return GraphPass(KernelEvaluator(self.graph, kernels), tokens)

    def fold_for(self, unit: Unit) -> Fold | None:
        return find_fold(self.graph, unit)


def spread_positions(graph: Graph) -> Graph:
    """The graph with short texts at places all over its table of positions, if it has one.

    A fit to the first positions alone would move its error to the others.
    """
    nodes = (
        node.but(spread=True) if isinstance(node, EmbedPosition) else node for node in graph.nodes
    )
    return Graph(nodes=tuple(nodes), rotations=graph.rotations)


def head_inputs(evaluator: Evaluator, tokens: Tensor) -> Tensor:
    """What the head reads, [batch, tokens, width]. It is far smaller than the logits."""
    graph = evaluator.graph
    values = {"tokens": tokens}
    evaluator.advance(values, 0, graph.nodes.index(graph.head))
    return values[graph.head.inputs[0]]


def logits_from(evaluator: Evaluator, inputs: Tensor) -> Tensor:
    """The head and what follows it: [batch, tokens, width] -> [batch, tokens, vocabulary]."""
    graph = evaluator.graph
    values = {graph.head.inputs[0]: inputs}
    evaluator.advance(values, graph.nodes.index(graph.head), None)
    return values[graph.nodes[-1].name]
