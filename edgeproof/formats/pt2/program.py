"""A graph as a torch module that owns its cache, in plain torch operators."""

import torch
from torch import Tensor, nn

from edgeproof.graph.delta import by_value_head, left_at_end, outputs_and_writes
from edgeproof.graph.evaluate import Evaluator, attend, convolve
from edgeproof.graph.nodes import Attention, Convolve, DeltaRule, Graph, Linear, Mixer
from edgeproof.quantize.store import Weights


def _attribute(name: str) -> str:
    return name.replace(".", "_")


class Cached(Evaluator):
    def __init__(self, module: "Program") -> None:
        super().__init__(module.model_graph, lambda name: getattr(module, _attribute(name)))
        self.context = module.context
        self.seen: dict[str, list[Tensor]] = {}

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight(node.weight))

    def attention(
        self, node: Attention, q: Tensor, k: Tensor, v: Tensor, positions: Tensor
    ) -> Tensor:
        owner = self.graph.cache_owner(node)
        if owner is node:
            self.seen[node.name] = self._read_then_write(node, k, v, positions)
        return attend(node, q, *self.seen[owner.name])

    def _read_then_write(
        self, node: Attention, k: Tensor, v: Tensor, positions: Tensor
    ) -> list[Tensor]:
        """In that order, so that a step may be longer than a ring."""
        first = positions[:1]
        last = positions[-1:]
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
        return [*seen, positions[:, None] - keys]

    def convolution(self, node: Convolve, x: Tensor, positions: Tensor) -> Tensor:
        """Position p is in row p + taps - 1, after rows that stay zero."""
        history = self.weight(f"{node.name}_inputs")
        before = node.taps - 1
        earlier = history.index_select(1, positions[:1] + torch.arange(before))
        history.index_copy_(1, positions + before, x)
        return convolve(torch.cat((earlier, x), 1), self.weight(node.weight))

    def delta_rule(self, node: DeltaRule, inputs: list[Tensor], positions: Tensor) -> Tensor:
        """The state is a sum of earlier tokens' writes, so those are kept by position."""
        histories = [self.weight(f"{node.name}_{kind}") for kind in ("keys", "writes", "decays")]
        keys, writes, decays = histories
        earlier = (torch.arange(self.context) < positions[:1])[:, None]
        left = (left_at_end(decays * earlier) * earlier).mT
        _, k, _, log_decay, _ = headed = by_value_head(*inputs)
        y, written = outputs_and_writes(lambda x: (x @ keys.mT * left) @ writes, *headed)
        for history, new in zip(histories, (k, written, log_decay), strict=True):
            history.index_copy_(2, positions, new)
        return y.transpose(1, 2)


def _kept(graph: Graph, node: Mixer, context: int, ring_cache: bool) -> dict[str, tuple[int, ...]]:
    """The shapes of what a layer keeps between steps."""
    if isinstance(node, Convolve):
        return {"inputs": (1, node.taps - 1 + context, *node.shape)}
    if isinstance(node, DeltaRule):
        sizes = {"keys": graph.input_shape(node, 1)[-1], "writes": node.shape[-1], "decays": 1}
        return {kind: (1, node.shape[0], context, size) for kind, size in sizes.items()}
    shape = (1, node.reach(context) if ring_cache else context, *graph.input_shape(node, 1))
    return dict.fromkeys(("keys", "values"), shape) if graph.cache_owner(node) is node else {}


class Program(nn.Module):
    def __init__(self, graph: Graph, weights: Weights, context: int, ring_cache: bool) -> None:
        super().__init__()
        self.model_graph = graph
        self.context = context
        self.ring = next(iter(graph.windows(context)), None) if ring_cache else None
        self.register_buffer("reached", torch.zeros(1, dtype=torch.int64))
        for name in graph.weight_names:
            self.register_buffer(_attribute(name), weights.tensor(name).detach().float())
        for node in graph.mixers:
            for kind, shape in _kept(graph, node, context, ring_cache).items():
                self.register_buffer(f"{node.name}_{kind}", torch.zeros(shape))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self.ring:
            first = positions[:1]
            reached = self.get_buffer("reached")
            whole = (first == 0) | (reached <= self.ring) | (first >= reached - 1)
            torch._assert_async(whole, "A ring that has wrapped can go back only to position 0.")
            reached.copy_(positions[-1:] + 1)
        evaluator = Cached(self)
        tail = self.model_graph.tail_start
        values = {"tokens": tokens}
        evaluator.advance(values, 0, tail, positions)
        values = {name: value[:, -1:] for name, value in values.items()}
        evaluator.advance(values, tail, None, positions[-1:])
        return values[self.model_graph.nodes[-1].name]
