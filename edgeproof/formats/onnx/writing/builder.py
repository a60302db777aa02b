"""Collect ONNX nodes and initializers. A value is its name."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import onnx
import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from edgeproof.formats.onnx.writing.data import TYPES, DataFiles

OPSETS = {"": 21, "com.microsoft": 1}
IR_VERSION = 10
CONTRIB = {
    "CausalConvWithState",
    "DynamicQuantizeMatMul",
    "FastGelu",
    "GroupQueryAttention",
    "LinearAttention",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "MultiHeadAttention",
    "RotaryEmbedding",
    "SkipSimplifiedLayerNormalization",
}
END = 2**31 - 1
SMALL_VALUES = 8
BUFFER_VALUES = 2**25
"""The fp32 values in 128 MiB, which is the largest buffer that every WebGPU adapter can bind."""

Operand = str | int | list[int] | Tensor


class Builder:
    def __init__(self, data: DataFiles) -> None:
        self.data = data
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.small: dict[tuple[torch.dtype, str], str] = {}
        """The names of scalars and short lists, which are stored once."""
        self.scope = "inputs"
        """What new values are named after, so that a runtime's error points at a layer."""
        self.serial = count()

    def name(self, kind: str) -> str:
        return f"{self.scope}/{kind}_{next(self.serial)}"

    def value(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        tensor = torch.as_tensor(operand)
        if tensor.numel() > SMALL_VALUES:
            return self._store(self.name("constant"), tensor)
        key = (tensor.dtype, str(tensor.tolist()))
        if key not in self.small:
            self.small[key] = self._store(f"constant_{len(self.small)}", tensor)
        return self.small[key]

    def _store(self, name: str, tensor: Tensor) -> str:
        self.initializers.append(self.data.add(name, tensor))
        return name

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

    def choose(
        self,
        condition: str,
        then: Callable[[], list[str]],
        otherwise: Callable[[], list[str]],
        outputs: list[str],
        dtype: torch.dtype,
    ) -> None:
        branches = {"then_branch": then, "else_branch": otherwise}
        graphs = {name: self._subgraph(build, dtype) for name, build in branches.items()}
        self.node("If", [condition], outputs, **graphs)

    def repeat(self, count: str, build: Callable[[str], str], dtype: torch.dtype) -> str:
        """The values built for each index below `count`, stacked on a new first axis."""
        index = helper.make_tensor_value_info(self.name("index"), TensorProto.INT64, [])
        go_on = helper.make_tensor_value_info(self.name("go_on"), TensorProto.BOOL, [])
        body = self._subgraph(lambda: [build(index.name)], dtype)
        body.input.extend([index, go_on])
        body.output.insert(0, go_on)
        return self.op("Loop", count, "", body=body)

    def _subgraph(self, build: Callable[[], list[str]], dtype: torch.dtype) -> GraphProto:
        outer = self.nodes
        self.nodes = []
        results = [helper.make_tensor_value_info(name, TYPES[dtype], None) for name in build()]
        inner = self.nodes
        self.nodes = outer
        return helper.make_graph(inner, self.name("branch"), [], results)

    def input(self, name: str, dtype: torch.dtype, *shape: int | str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))
        return name

    def output(self, name: str, dtype: torch.dtype, *shape: int | str) -> str:
        self.outputs.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))
        return name

    def save(self, name: str, context: int) -> None:
        model = helper.make_model(
            helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.initializers),
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
            ir_version=IR_VERSION,
            producer_name="edgeproof",
        )
        helper.set_model_props(model, {"context_length": str(context)})
        onnx.save(model, self.data.model)
