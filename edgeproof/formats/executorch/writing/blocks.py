"""Everything between two attentions or delta rules, as one XNNPACK call."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.plain import as_quantized, clamped, normalized, plain
from edgeproof.formats.executorch.writing.rotary import Rotary
from edgeproof.formats.executorch.writing.state import States
from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.graph import nodes as n
from edgeproof.quantize.rounding import Quantized, concatenate
from edgeproof.quantize.store import Weights


class Blocks:
    def __init__(
        self,
        m: Assembler,
        graph: n.Graph,
        weights: Weights,
        positions: Value,
        count: Value,
        states: States | None,
    ) -> None:
        self.m = m
        self.graph = graph
        self.weights = weights
        self.positions = positions
        self.count = count
        self.states = states
        self.rotaries = [Rotary(m, rotation, positions, count) for rotation in graph.rotations]

    def lower(self, start: int, stop: int, values: dict[str, Value]) -> None:
        """Add a run of nodes to the method, and to `values` whichever are read after it."""
        if start == stop:
            return
        x = Subgraph(self.m)
        made = dict[str, int]()
        nodes = self.graph.nodes[start:stop]
        windows = dict[int, Value]()
        for node in nodes:
            if node.name in made:
                continue
            inputs = [made[name] if name in made else x.input(values[name]) for name in node.inputs]
            if isinstance(node, n.Linear):
                layers = [e for e in nodes if isinstance(e, n.Linear) and e.inputs == node.inputs]
                made.update(self._linears(x, layers, inputs[0]))
            elif isinstance(node, n.Convolve):
                made[node.name], padded, state = self._convolve(x, node, inputs[0])
                windows[padded] = state
            else:
                made[node.name] = self._node(x, node, inputs)
        outputs = {name: made[name] for name in self.graph.live_at(stop) if name in made}
        values.update({name: self.m.tensor(*x.shape(each)) for name, each in outputs.items()})
        read = {each: self.m.tensor(*x.shape(each)) for each in windows}
        x.call({each: values[name] for name, each in outputs.items()} | read)
        for each, state in windows.items():  # XNNPACK cannot slice from the end of an axis.
            self.m.call("slice_copy.Tensor_out", read[each], 1, self.count, None, 1, out=state)

    def _linears(self, x: Subgraph, layers: list[n.Linear], a: int) -> Iterator[tuple[str, int]]:
        """Of one input. Those in one layout are one product, which keeps the threads at work."""
        alike: dict[object, dict[n.Linear, Quantized]] = {}
        for layer in layers:
            matrix = self.weights.matrix(layer.name)
            if matrix:
                layout = (matrix.bits, matrix.group, matrix.scales.dtype, layer.bias is None)
                alike.setdefault(layout, {})[layer] = matrix
            else:
                yield layer.name, x.linear(a, self.weights.tensor(layer.weight), self._bias(layer))
        for index, matrices in enumerate(alike.values()):
            if index == 0:
                a = as_quantized(x, a, self.weights.gain(next(iter(matrices)).name))
            if len(matrices) == 1:
                ((layer, matrix),) = matrices.items()
                yield layer.name, x.linear(a, matrix, self._bias(layer))
                continue
            biases = [self.weights.tensor(layer.bias) for layer in matrices if layer.bias]
            y = x.linear(a, concatenate(matrices.values()), torch.cat(biases) if biases else None)
            at = 0
            for layer in matrices:
                yield layer.name, x.slice(y, at, layer.shape[0])
                at += layer.shape[0]

    def _node(self, x: Subgraph, node: n.Node, inputs: Sequence[int]) -> int:
        match node:
            case n.Norm():
                gain = self.weights.tensor(node.weight).float() if node.weight else 0
                return self._biased(x, node, normalized(x, node, inputs[0], gain + node.offset))
            case n.Rope():
                return self.rotaries[node.rotation].turn(x, inputs[0])
            case n.ScaleByPosition():
                return x.mul(inputs[0], self._factors(x, node))
        return plain(x, node, inputs)

    def _bias(self, node: n.Linear | n.Norm | n.Convolve) -> Tensor | None:
        return self.weights.tensor(node.bias) if node.bias else None

    def _biased(self, x: Subgraph, node: n.Norm, y: int) -> int:
        bias = self._bias(node)
        return y if bias is None else x.add(y, x.constant(bias))

    def _convolve(self, x: Subgraph, node: n.Convolve, a: int) -> tuple[int, int, Value]:
        """Its result, its inputs from the earliest that it read, and the state that has those."""
        assert self.states
        state = self.states.state(1, node.taps - 1, 1, *node.shape)
        column = x.reshape(a, (*x.shape(a)[:2], 1, *node.shape))
        padded = x.concat(x.input(state), column, axis=1)
        y = x.convolve(padded, self.weights.tensor(node.weight)[:, 0], self._bias(node))
        return x.reshape(y, x.shape(a)), padded, state

    def _factors(self, x: Subgraph, node: n.ScaleByPosition) -> int:
        """A sum of the steps that each position has reached."""
        (most,) = self.positions.shape
        ones = [1] * len(node.shape)
        column = x.reshape(x.input(self.positions), (1, most, *ones))
        past = x.sub(column, x.constant(torch.tensor(node.starts) - 1))
        steps = torch.tensor(node.factors, dtype=torch.float64).diff(prepend=torch.zeros(1))
        return x.linear(clamped(x, past, 0, 1), steps[None])
