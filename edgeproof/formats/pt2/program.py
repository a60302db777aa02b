"""A graph as a torch module that owns its cache, in plain torch operators."""

import torch
from torch import Tensor, nn

from edgeproof.graph.evaluate import Evaluator, attend
from edgeproof.graph.nodes import Attention, Graph, Linear, Norm
from edgeproof.quantize.store import Weights


def _attribute(name: str) -> str:
    return name.replace(".", "_")


class Cached(Evaluator):
    def __init__(self, module: "Program") -> None:
        super().__init__(module.model_graph, lambda name: getattr(module, _attribute(name)))
        self.context = module.context

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight(node.weight))

    def attention(
        self, node: Attention, q: Tensor, k: Tensor, v: Tensor, positions: Tensor
    ) -> Tensor:
        """Read the ring and the new keys; write afterwards, so that a step may be of any length."""
        reach, first, last = node.reach(self.context), positions[:1], positions[-1:]
        slots = torch.arange(reach)
        held = first - 1 - (first - 1 - slots) % reach  # Negative where nothing is held yet.
        keys = torch.cat((torch.where(held < 0, self.context, held), positions))
        wanted = last - (last - slots) % reach
        source = torch.where(wanted < first, slots, reach + wanted - first)
        seen = []
        for kind, new in (("keys", k), ("values", v)):
            cache = self.weight(f"{node.name}_{kind}")
            seen.append(torch.cat((cache, new), 1))
            cache.copy_(seen[-1].index_select(1, source))
        return attend(node, q, seen[0], seen[1], positions[:, None] - keys)


class Program(nn.Module):
    def __init__(self, graph: Graph, weights: Weights, context: int) -> None:
        super().__init__()
        self.model_graph, self.context = graph, context
        weighted = [node for node in graph.nodes if isinstance(node, Linear | Norm)]
        names = {
            graph.embedding.weight,
            *(name for n in weighted for name in (n.weight, n.bias) if name),
        }
        for name in sorted(names):
            self.register_buffer(_attribute(name), weights.tensor(name).detach().float())
        for node in graph.attentions:
            shape = (1, node.reach(context), *graph.input_shape(node, 1))
            for kind in ("keys", "values"):
                self.register_buffer(f"{node.name}_{kind}", torch.zeros(shape))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        evaluator, tail = Cached(self), self.model_graph.tail_start
        values = {"tokens": tokens}
        evaluator.advance(values, 0, tail, positions)
        values = {name: value[:, -1:] for name, value in values.items()}
        evaluator.advance(values, tail, None, positions[-1:])
        return values[self.model_graph.nodes[-1].name]
