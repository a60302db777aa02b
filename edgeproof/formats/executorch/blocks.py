"""Everything between two attentions, as one XNNPACK call."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from edgeproof.formats.executorch.assembler import Assembler, Value
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph import nodes as n
from edgeproof.quantize.store import Weights

UNARY = {"gelu": "Gelu", "tanh": "Tanh"}
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def rotation_tables(
    m: Assembler, rotation: n.Rotation, positions: Value, count: Value
) -> list[Value]:
    """Cosines and sines, [count, 1, head size]. Each pair's first sine is negated."""
    half = torch.tensor(rotation.frequencies)
    frequencies = torch.stack((-half, half), -1 if rotation.interleaved else 0).view(1, 1, -1)
    shape = (positions.shape[0], 1, frequencies.numel())
    column = m.view(positions, shape[0], 1, 1, sizes=[count, 1, 1])
    angles = m.call("mul.out", column, frequencies, out=m.tensor(*shape))
    tables = [m.call(name, angles, out=m.tensor(*shape)) for name in ("cos.out", "sin.out")]
    if rotation.amplitude == 1:
        return tables
    return [m.call("mul.Scalar_out", t, rotation.amplitude, out=m.tensor(*shape)) for t in tables]


class Blocks:
    def __init__(
        self, m: Assembler, graph: n.Graph, weights: Weights, tables: list[list[Value]]
    ) -> None:
        self.m, self.graph, self.weights, self.tables = m, graph, weights, tables

    def lower(self, start: int, stop: int, values: dict[str, Value]) -> None:
        """Add a run of nodes to the method, and to `values` whichever are read after it."""
        if start == stop:
            return
        x, made = Subgraph(self.m), dict[str, int]()
        for node in self.graph.nodes[start:stop]:
            inputs = [made[name] if name in made else x.input(values[name]) for name in node.inputs]
            made[node.name] = self._node(x, node, inputs)
        outputs = {name: made[name] for name in self.graph.live_at(stop) if name in made}
        values.update({name: self.m.tensor(*x.shape(each)) for name, each in outputs.items()})
        x.call({each: values[name] for name, each in outputs.items()})

    def _node(self, x: Subgraph, node: n.Node, inputs: Sequence[int]) -> int:
        a = inputs[0]
        match node:
            case n.Linear():
                matrix = self.weights.matrix(node.name) or self.weights.tensor(node.weight)
                return x.linear(a, matrix, self._bias(node))
            case n.Norm():
                return self._norm(x, node, a)
            case n.Rope():
                return self._rope(x, node, a)
            case n.Activation(kind="silu"):
                return x.mul(a, x.unary("Sigmoid", a))
            case n.Activation(kind="gelu_tanh"):
                # Spelled out: ExecuTorch 1.4, which optimum-executorch pins, lacks ApproxGelu.
                cubic = x.mul(x.unary("Square", a), x.constant(GELU_SLOPE * 0.044715))
                return x.mul(a, x.unary("Sigmoid", x.mul(a, x.add(cubic, x.constant(GELU_SLOPE)))))
            case n.Activation():
                return x.unary(UNARY[node.kind], a)
            case n.Add():
                return x.add(a, inputs[1])
            case n.Mul():
                return x.mul(a, inputs[1])
            case n.Scale():
                return x.mul(a, x.constant(node.factor))
            case n.Reshape():
                return x.reshape(a, (*x.shape(a)[:2], *node.shape))
            case n.Slice():
                return x.slice(a, node.start, node.shape[-1])
        raise ValueError(f"{node.name} does not run in XNNPACK")

    def _bias(self, node: n.Linear | n.Norm) -> Tensor | None:
        return self.weights.tensor(node.bias) if node.bias else None

    def _norm(self, x: Subgraph, node: n.Norm, a: int) -> int:
        # The delegate has no mean over one axis, but a linear layer of one row is just that.
        mean = torch.full((1, node.shape[-1]), 1 / node.shape[-1])
        if node.centred:
            a = x.binary("Subtract", a, x.linear(a, mean))
        variance = x.linear(x.unary("Square", a), mean, torch.tensor([node.eps]))
        gain = self.weights.tensor(node.weight).float() + node.offset
        y = x.mul(x.mul(a, x.unary("ReciprocalSquareRoot", variance)), x.constant(gain))
        bias = self._bias(node)
        return y if bias is None else x.add(y, x.constant(bias))

    def _rope(self, x: Subgraph, node: n.Rope, a: int) -> int:
        size = node.shape[-1]
        if self.graph.rotations[node.rotation].interleaved:
            partners = x.linear(a, torch.eye(size)[torch.arange(size) ^ 1])
        else:
            partners = x.concat(x.slice(a, size // 2, size // 2), x.slice(a, 0, size // 2))
        cos, sin = (x.input(table) for table in self.tables[node.rotation])
        return x.add(x.mul(a, cos), x.mul(partners, sin))
