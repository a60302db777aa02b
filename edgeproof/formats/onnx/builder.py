"""Collect ONNX nodes and initializers. A value is its name."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from edgeproof.formats.onnx.data import TYPES, DataFiles

CONTRIB = {
    "FastGelu",
    "GroupQueryAttention",
    "MatMulNBits",
    "RotaryEmbedding",
    "SkipSimplifiedLayerNormalization",
}
END = 2**31 - 1

Operand = str | int | list[int] | Tensor


class Builder:
    def __init__(self, data: DataFiles) -> None:
        self.data = data
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.scope = "inputs"
        """What new values are named after, so that a runtime's error points at a layer."""
        self.serial = count()

    def name(self, kind: str) -> str:
        return f"{self.scope}/{kind}_{next(self.serial)}"

    def value(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        self.initializers.append(self.data.add(self.name("constant"), torch.as_tensor(operand)))
        return str(self.initializers[-1].name)

    def node(self, op: str, inputs: Sequence[Operand], outputs: list[str], **settings: Any) -> None:
        domain = "com.microsoft" if op in CONTRIB else ""
        names = [self.value(operand) for operand in inputs]
        self.nodes.append(
            helper.make_node(op, names, outputs, outputs[0], None, domain, **settings)
        )

    def op(self, op: str, *inputs: Operand, **settings: Any) -> str:
        output = self.name(op)
        self.node(op, inputs, [output], **settings)
        return output

    def cast(self, x: Operand, dtype: torch.dtype) -> str:
        return self.op("Cast", x, to=TYPES[dtype])

    def concat(self, parts: Sequence[str], axis: int) -> str:
        return self.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """An If between two fp32 values."""
        return self.op(
            "If", condition, then_branch=self._branch(then), else_branch=self._branch(otherwise)
        )

    def _branch(self, build: Callable[[], str]) -> GraphProto:
        outer, self.nodes = self.nodes, []
        result = helper.make_tensor_value_info(build(), TensorProto.FLOAT, None)
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self.name("branch"), [], [result])

    def input(self, name: str, dtype: torch.dtype, *shape: int | str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))
        return name

    def output(self, name: str, dtype: torch.dtype, *shape: int | str) -> str:
        self.outputs.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))
        return name
