"""Translate a graph into the signatures that the engine calls: `decode`, and some `prefill_N`."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch

from edgeproof.formats.litertlm.writing import elementwise, embedders, recurrent
from edgeproof.formats.litertlm.writing.attention import Attention
from edgeproof.formats.litertlm.writing.matrices import Matrices
from edgeproof.formats.litertlm.writing.positions import Positions
from edgeproof.formats.litertlm.writing.states import state_names
from edgeproof.formats.litertlm.writing.subgraph import INT, Subgraph, Value
from edgeproof.formats.litertlm.writing.tflite import Model
from edgeproof.graph import nodes as n
from edgeproof.quantize.graph_inventory import matrices_of
from edgeproof.quantize.store import Weights

PREFILL_LENGTHS = (128, 32)
"""A step costs its whole length, however much of that is padding."""


def cache_length(context: int) -> int:
    """With room for a last step's padding, without which the engine refuses a prompt that fits."""
    step = min(PREFILL_LENGTHS)
    return (math.ceil(context / step) + 1) * step


def decoder(graph: n.Graph, weights: Weights, context: int) -> Model:
    model = Model()
    matrices = Matrices(model, weights)
    capacity = cache_length(context)
    lengths = [length for length in PREFILL_LENGTHS if length <= context]
    steps = {f"prefill_{length}": length for length in lengths} | {"decode": 1}
    # The engine wants the signatures' subgraphs before those of their composites.
    subgraphs = [Subgraph(model, name) for name in steps]
    for g, tokens in zip(subgraphs, steps.values(), strict=True):
        Step(Positions(g, tokens, capacity), graph, matrices).build()
    return model


class Step:
    """One signature. Values are [1, tokens, *node.shape]."""

    def __init__(self, positions: Positions, graph: n.Graph, matrices: Matrices) -> None:
        self.g = positions.g
        self.positions = positions
        self.graph = graph
        self.matrices = matrices
        self.weights = matrices.weights
        self.by_node = matrices_of(graph)
        self.attention = Attention(positions)
        self.state_names = state_names(graph)
        self.values: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}

    def build(self) -> None:
        """A prefill gives no logits, so it computes only what the states need."""
        last = self.graph.nodes[-1]
        needed = {last.name} if self.positions.tokens == 1 else set()
        for node in reversed(self.graph.nodes):
            if node.name in needed or node in self.state_names:
                only_writes = isinstance(node, n.Attention) and node.name not in needed
                needed.update(node.inputs[1:] if only_writes else (node.name, *node.inputs))
        for node in self.graph.nodes:
            if isinstance(node, n.Attention) and node in self.state_names:
                for name, written in zip(self.state_names[node], node.inputs[1:], strict=True):
                    self.outputs[name] = self.attention.extend(name, self.values[written])
            if node.name in needed and node.name not in self.values:
                self.values[node.name] = self.translate(node)
        if last.name in needed:
            self.outputs["logits"] = self.values[last.name]
        self.g.publish(self.outputs)

    def translate(self, node: n.Node) -> Value:
        positions = self.positions
        if isinstance(node, n.Embed):
            return self.embed(node)
        if isinstance(node, n.EmbedPosition):
            table = self.weights.tensor(node.weight)[node.offset :]
            return positions.rows_of(table[: positions.capacity])
        x = self.values[node.inputs[0]]
        match node:
            case n.Linear():
                self.values.update(self.linears(node.inputs[0]))
                return self.values[node.name]
            case n.Norm():
                weight = self.weights.tensor(node.weight).float() if node.weight else 0
                gain = torch.full(node.shape[-1:], node.offset) + weight
                return self.biased(node, elementwise.normalized(self.g, node, x, gain))
            case n.Rope():
                return positions.rotate(self.graph.rotations[node.rotation], x)
            case n.ScaleByPosition():
                return positions.scale(node, x)
            case n.Attention():
                keys, values = self.state_names[self.graph.cache_owner(node)]
                return self.attention.attend(node, x, self.outputs[keys], self.outputs[values])
            case n.Convolve():
                (name,) = self.state_names[node]
                taps = self.weights.tensor(node.weight)[:, 0]
                y, self.outputs[name] = recurrent.convolve(positions, name, x, taps)
                return self.biased(node, y)
            case n.DeltaRule():
                (name,) = self.state_names[node]
                y, self.outputs[name] = recurrent.delta_rule(positions, name, self.inputs(node))
                return y
        return elementwise.translate(self.g, node, self.inputs(node))

    def inputs(self, node: n.Node) -> list[Value]:
        return [self.values[name] for name in node.inputs]

    @cached_property
    def tokens(self) -> Value:
        """[tokens]."""
        count = self.positions.tokens
        if embedders.layer_tables(self.graph):
            return embedders.tokens_in(self.g, count)
        return self.g.reshape(self.g.input("tokens", (1, count), INT), count)

    def embed(self, node: n.Embed) -> Value:
        g = self.g
        if node is not self.graph.embedding:
            return embedders.rows_in(g, self.graph, node, self.positions.tokens)
        table = self.by_node[node.name]
        rows = g.look_up(self.matrices.tensor(g, [table]), self.tokens)
        rows = g.reshape(rows, 1, *rows.shape)
        gain = self.weights.gain(table.name)
        if gain is None:
            return rows
        return g.mul(elementwise.rotated(g, rows), gain)  # It is stored as the head takes it.

    def linears(self, name: str) -> Iterator[tuple[str, Value]]:
        """Every layer that reads a value. Those in one layout are one product."""
        g = self.g
        x = self.values[name]
        layers = [each for each in self.graph.readers(name) if isinstance(each, n.Linear)]
        alike: dict[object, list[n.Linear]] = {}
        for layer in layers:
            integers = self.weights.matrix(layer.name)
            if integers:
                alike.setdefault((integers.bits, integers.group), []).append(layer)
            else:
                matrix = self.matrices.tensor(g, [self.by_node[layer.name]])
                yield layer.name, self.biased(layer, g.linear(x, matrix))
        groups = list(alike.values())
        gain = self.weights.gain(groups[0][0].name) if groups else None
        if gain is not None:
            x = elementwise.rotated(g, g.mul(x, gain))
        for group in groups:
            y = g.linear(x, self.matrices.tensor(g, [self.by_node[each.name] for each in group]))
            start = 0
            for layer in group:
                yield layer.name, self.biased(layer, g.slice(y, start, layer.shape[0]))
                start += layer.shape[0]

    def biased(self, node: n.Linear | n.Norm | n.Convolve, y: Value) -> Value:
        return self.g.add(y, self.weights.tensor(node.bias)) if node.bias else y
