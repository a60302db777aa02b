"""The method `forward(tokens[1, S], positions[S]) -> logits[1, 1, V]`, for any S up to the context.

It loops over chunks inside the program, so scratch memory does not grow with S, and a sliding layer
never reads more than its window and one chunk. The layers after the last one that keeps anything
run once, for the last token.
"""

import torch

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.attention import attend
from edgeproof.formats.executorch.writing.blocks import Blocks
from edgeproof.formats.executorch.writing.cache import Cache
from edgeproof.formats.executorch.writing.container import Table
from edgeproof.formats.executorch.writing.delta import delta_rule
from edgeproof.formats.executorch.writing.ring import Chunk, Ring
from edgeproof.formats.executorch.writing.state import States
from edgeproof.formats.executorch.writing.table import embed, embed_positions, rescore
from edgeproof.graph import nodes as n
from edgeproof.quantize.store import REMAINDER, Weights


class Forward:
    def __init__(
        self,
        m: Assembler,
        graph: n.Graph,
        weights: Weights,
        context: int,
        history: bool,
        cache_bits: int,
    ) -> None:
        self.m = m
        self.graph = graph
        self.weights = weights
        self.context = context
        self.history = history
        self.cache_bits = cache_bits
        self.values: dict[str, Value] = {}
        self.caches: dict[tuple[str, int], Cache] = {}
        self.rings: dict[int, Ring] = {}
        self.states: States | None = None

    def method(self, most: int) -> Table:
        m = self.m
        context = self.context
        most = min(most, self.context)
        tokens = m.tensor(1, context, dtype=torch.int64, kept=True)
        positions = m.tensor(context, dtype=torch.int64, kept=True)
        first = m.number("aten::_local_scalar_dense", m.cut(positions, 0, 0, 1, 1))
        stop = m.number("add", first, m.number("aten::sym_size.int", tokens, 1))
        reached = m.value(0)
        tail = self._tail_start()
        if any(not isinstance(node, n.Attention) for node in self.graph.mixers):
            self.states = States(m, tokens, first, reached)
        states = self.states
        source, origin = (states.tokens, 0) if states else (tokens, first)
        start = m.number("add", states.resume if states else first, 0)

        with m.until(start, stop):
            end = m.number("sym_min", m.number("add", start, most), stop)
            if states:
                states.open_chunk(start, end)
            ordinals = m.call("arange.start_out", start, end, 1, out=m.tensor(most))
            chunk = Chunk(start, m.number("sub", end, start), end, ordinals, reached)
            fed = m.cut(
                source, 1, m.number("sub", start, origin), m.number("sub", end, origin), most
            )
            self._chunk(chunk, fed, tail)
            if states:
                states.close_chunk(end)
            m.assign(reached, end)
            m.assign(start, end)
        return m.finish([tokens, positions], [self._last_token(chunk, tail)])

    def _tail_start(self) -> int:
        """The node after the last one that adds to a cache or a state."""
        graph = self.graph
        writers = (graph.cache_owner(e) if isinstance(e, n.Attention) else e for e in graph.mixers)
        return max(map(graph.nodes.index, writers)) + 1

    def _chunk(self, chunk: Chunk, tokens: Value, stop: int) -> None:
        m = self.m
        graph = self.graph
        for reach in sorted({node.reach(self.context) for node in graph.attentions}):
            self.rings[reach] = Ring(m, chunk, reach, self.context, self.history)
        m.assign(chunk.reached, 2 * self.context)  # A call that fails from here spoils the rings.
        tables = [node for node in graph.nodes if isinstance(node, n.Embed | n.EmbedPosition)]
        for node in tables:
            self.values[node.name] = (
                embed(m, graph, node, self.weights, tokens)
                if isinstance(node, n.Embed)
                else embed_positions(m, node, self.weights, chunk, self.context)
            )
        blocks = Blocks(m, graph, self.weights, chunk.positions, chunk.count, self.states)
        self._layers(blocks, len(tables), stop)

    def _last_token(self, chunk: Chunk, start: int) -> Value:
        m = self.m
        graph = self.graph
        values = self.values
        last = m.number("sub", chunk.count, 1)
        for name in graph.live_at(start):
            values[name] = m.cut(values[name], 1, last, chunk.count, 1)
        position = m.cut(chunk.positions, 0, last, chunk.count, 1)
        blocks = Blocks(m, graph, self.weights, position, m.value(1), None)
        remainder = self.weights.matrix(REMAINDER)
        if remainder:
            head = graph.head
            at = graph.nodes.index(graph.head)
            self._layers(blocks, start, at)
            start = at + 1
            blocks.lower(at, start, values)
            hidden = values[head.inputs[0]]
            gain = self.weights.gain(head.name)
            values[head.name] = rescore(m, values[head.name], hidden, remainder, gain)
        self._layers(blocks, start, len(graph.nodes))
        return values[graph.nodes[-1].name]

    def _layers(self, blocks: Blocks, start: int, stop: int) -> None:
        for index, node in enumerate(self.graph.nodes[start:stop], start):
            if isinstance(node, n.Attention | n.DeltaRule):
                blocks.lower(start, index, self.values)
                start = index + 1
            if isinstance(node, n.Attention):
                self.values[node.name] = self._attend(node)
            elif isinstance(node, n.DeltaRule):
                assert self.states
                inputs = [self.values[name] for name in node.inputs]
                self.values[node.name] = delta_rule(self.m, inputs, self.states, blocks.count)
        blocks.lower(start, stop, self.values)

    def _attend(self, node: n.Attention) -> Value:
        q, *kv = node.inputs
        reach = node.reach(self.context)
        for name in kv:
            if (name, reach) not in self.caches:
                cache = Cache(self.rings[reach], self.values[name], self.cache_bits)
                self.caches[name, reach] = cache
        return attend(node, self.values[q], *(self.caches[name, reach] for name in kv))
