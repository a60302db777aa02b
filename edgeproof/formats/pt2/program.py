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
        """Read the window, and write afterwards, so that a step may be longer than a ring."""
        first, last = positions[:1], positions[-1:]
        earlier = first + torch.arange(1 - node.reach(self.context), 0)
        keys = torch.cat((torch.where(earlier < 0, self.context, earlier), positions))
        seen = []
        for kind, new in (("keys", k), ("values", v)):
            cache = self.weight(f"{node.name}_{kind}")
            size = cache.shape[1]  # Position p lives in slot p % size.
            seen.append(torch.cat((cache.index_select(1, earlier % size), new), 1))
            # Tokens that share a slot all write the newest one's row, since their order is open.
            newest = last - (last - positions) % size
            cache.index_copy_(1, positions % size, new.index_select(1, newest - first))
        return attend(node, q, seen[0], seen[1], positions[:, None] - keys)


class Program(nn.Module):
    def __init__(self, graph: Graph, weights: Weights, context: int, ring_cache: bool) -> None:
        super().__init__()
        self.model_graph, self.context = graph, context
        self.ring = next(iter(graph.windows(context)), None) if ring_cache else None
        self.register_buffer("reached", torch.zeros(1, dtype=torch.int64))
        weighted = [node for node in graph.nodes if isinstance(node, Linear | Norm)]
        names = {
            graph.embedding.weight,
            *(name for n in weighted for name in (n.weight, n.bias) if name),
        }
        for name in sorted(names):
            self.register_buffer(_attribute(name), weights.tensor(name).detach().float())
        for node in graph.attentions:
            shape = (1, node.reach(context) if ring_cache else context, *graph.input_shape(node, 1))
            for kind in ("keys", "values"):
                self.register_buffer(f"{node.name}_{kind}", torch.zeros(shape))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self.ring:
            first, reached = positions[:1], self.get_buffer("reached")
            whole = (first == 0) | (reached <= self.ring) | (first >= reached - 1)
            torch._assert_async(whole, "A ring that has wrapped can go back only to position 0.")
            reached.copy_(positions[-1:] + 1)
        evaluator, tail = Cached(self), self.model_graph.tail_start
        values = {"tokens": tokens}
        evaluator.advance(values, 0, tail, positions)
        values = {name: value[:, -1:] for name, value in values.items()}
        evaluator.advance(values, tail, None, positions[-1:])
        return values[self.model_graph.nodes[-1].name]
