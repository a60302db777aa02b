"""Assemble one call of the XNNPACK delegate."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgeproof.formats.executorch.library import XNNPACK_SCHEMA
from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.container import Table, aligned, flatbuffer, union
from edgeproof.quantize.rounding import Quantized

INVALID_ID = 2**32 - 1
BY_NAME = 2**64 - 1
EXTERNAL_INPUT = 1
EXTERNAL_OUTPUT = 2
TRANSPOSE_B = 1


class Subgraph:
    """Tensors are integer ids. Shapes are upper bounds; the runtime infers the real ones."""

    def __init__(self, m: Assembler) -> None:
        self.m = m
        self.tensors: list[Table] = []
        self.values: list[Table] = []
        self.nodes: list[Table] = []
        self.data: list[Table] = [{"offset": 0, "size": 0}]
        self.inputs: dict[Value, int] = {}

    def shape(self, x: int) -> tuple[int, ...]:
        return tuple(self.tensors[x]["dims"])

    def input(self, value: Value) -> int:
        if value not in self.inputs:
            whole = value.dtype == torch.int8
            self.inputs[value] = self._bytes(value.shape) if whole else self._tensor(value.shape)
        return self.inputs[value]

    def floats(self, value: Value) -> int:
        x = self.input(value)
        return self.unary("Convert", x) if value.dtype == torch.int8 else x

    def rounded(self, x: int) -> int:
        """To the nearest int8."""
        y = self._bytes(self.shape(x))
        self._emit("Convert", input_id=x, output_id=y)
        return y

    def constant(self, values: Tensor | float) -> int:
        """Passed as an input: before 1.6, ExecuTorch frees whatever XNNPACK has not packed."""
        return self.input(self.m.constant(torch.atleast_1d(torch.as_tensor(values)).float()))

    def unary(self, kind: str, x: int) -> int:
        return self._node(kind, self.shape(x), input_id=x)

    def binary(self, kind: str, x: int, y: int) -> int:
        shape = torch.broadcast_shapes(self.shape(x), self.shape(y))
        return self._node(kind, shape, input1_id=x, input2_id=y)

    def add(self, x: int, y: int) -> int:
        return self.binary("Add", x, y)

    def sub(self, x: int, y: int) -> int:
        return self.binary("Subtract", x, y)

    def mul(self, x: int, y: int) -> int:
        return self.binary("Multiply", x, y)

    def matmul(self, x: int, y: int, transposed: bool = False) -> int:
        batch = torch.broadcast_shapes(self.shape(x)[:-2], self.shape(y)[:-2])
        shape = (*batch, self.shape(x)[-2], self.shape(y)[-2 if transposed else -1])
        flags = TRANSPOSE_B if transposed else 0
        return self._node("BatchMatrixMultiply", shape, input1_id=x, input2_id=y, flags=flags)

    def reshape(self, x: int, shape: Sequence[int], free: int = 1) -> int:
        """The axis `free` takes whatever size is left, which XNNPACK writes as 0."""
        sizes = [0 if axis == free else size for axis, size in enumerate(shape)]
        return self._node("StaticReshape", shape, input_id=x, num_dims=len(shape), new_shape=sizes)

    def transpose(self, x: int, *order: int) -> int:
        shape = [self.shape(x)[axis] for axis in order]
        return self._node("StaticTranspose", shape, input_id=x, num_dims=len(order), perm=order)

    def slice(self, x: int, start: int, size: int, axis: int = -1) -> int:
        shape = list(self.shape(x))
        offsets = [0] * len(shape)
        sizes = [0] * len(shape)  # A size of 0 keeps a whole axis.
        offsets[axis] = start
        sizes[axis] = size
        shape[axis] = size
        bounds = {"num_dims": len(shape), "offsets": offsets, "sizes": sizes}
        return self._node("StaticSlice", shape, input_id=x, **bounds)

    def concat(self, *parts: int, axis: int = -1) -> int:
        """Of two to five."""
        shape = list(self.shape(parts[0]))
        shape[axis] = sum(self.shape(part)[axis] for part in parts)
        ids = [*parts, *[INVALID_ID] * (5 - len(parts))]
        fields = {f"input{index}_id": each for index, each in enumerate(ids, 1)}
        return self._node(f"Concatenate{len(parts)}", shape, axis=axis % len(shape), **fields)

    def convolve(self, x: int, taps: Tensor, bias: Tensor | None) -> int:
        """Each channel by itself, with no padding. `x` is [1, tokens, 1, C], `taps` [C, size]."""
        channels, size = taps.shape
        tokens = self.shape(x)[1]
        ones = ("kernel_width", "group_input_channels", "group_output_channels")
        steps = (f"{a}_{b}" for a in ("subsampling", "dilation") for b in ("height", "width"))
        return self._node(
            "DepthwiseConv2d",
            (1, tokens - size + 1, 1, channels),
            input1_id=x,
            filter_id=self._packed(taps.T[None, :, None]),
            bias_id=self._packed(torch.zeros(channels) if bias is None else bias),
            kernel_height=size,
            groups=channels,
            **dict.fromkeys([*ones, *steps], 1),
        )

    def linear(self, x: int, weight: Tensor | Quantized, bias: Tensor | None = None) -> int:
        if isinstance(weight, Quantized):
            # Each layer converts its own input: on Arm, the packing depends on the weights' type.
            dynamic = union("quant_params", "PerTokenDynamicQuant", num_nonbatch_dims=1)
            converted = self._tensor(self.shape(x), "qdint8", dynamic)
            self._emit("Convert", input_id=x, output_id=converted)
            x = converted
            matrix = self._quantized(weight)
        else:
            matrix = self._packed(weight)
        bias_id = INVALID_ID if bias is None else self._packed(bias)
        shape = (*self.shape(x)[:-1], self.shape(matrix)[0])
        return self._node("FullyConnected", shape, input1_id=x, filter_id=matrix, bias_id=bias_id)

    def call(self, outputs: dict[int, Value]) -> None:
        """Finish the subgraph, and add its call to the method."""
        inputs = list(self.inputs.values())
        for external_id, x in enumerate([*inputs, *outputs]):
            flags = EXTERNAL_OUTPUT if x in outputs else EXTERNAL_INPUT
            self.tensors[x].update(external_id=external_id, flags=flags)
        graph = {
            "version": "0",
            "xnodes": self.nodes,
            "xvalues": self.values,
            "num_externs": len(inputs) + len(outputs),
            "input_ids": inputs,
            "output_ids": list(outputs),
            "constant_data": self.data,
        }
        body = flatbuffer(XNNPACK_SCHEMA, graph)
        start = aligned(30)
        end = aligned(30) + aligned(len(body))
        header = struct.pack("<4x4sHIIIQ", b"XH00", 30, start, len(body), end, 0)
        blob = (header.ljust(start, b"\0") + body).ljust(end, b"\0")
        self.m.delegate(blob, [*self.inputs, *outputs.values()])

    def _packed(self, tensor: Tensor) -> int:
        """A linear layer's weight or bias, which XNNPACK copies as it loads."""
        return self._tensor(tensor.shape, constant_buffer_idx=self._data(tensor.float()))

    def _bytes(self, shape: Sequence[int]) -> int:
        layout = union("quant_params", "PerTensorQuant", scale=1.0, zero_point=0)
        return self._tensor(shape, "qint8", layout)

    def _quantized(self, weight: Quantized) -> int:
        scales = {
            "scale": [],
            "scale_buffer_idx": self._data(weight.scales),
            "num_scales": weight.scales.numel(),
        }
        data = weight.values if weight.bits == 8 else weight.nibbles()
        if weight.scales.dtype == torch.float32:
            kind = f"qcint{weight.bits}"
            layout = union("quant_params", "PerChannelQuant", **scales)
        else:
            kind = "qbint4"
            layout = union(
                "quant_params", "PerChannelGroupQuant", group_size=weight.group, **scales
            )
        index = self._data(data, weight.scales)
        return self._tensor(weight.values.shape, kind, layout, constant_buffer_idx=index)

    def _data(self, tensor: Tensor, *packed_with: Tensor) -> int:
        name = self.m.container.add_named(tensor, *packed_with)
        self.data.append({"offset": BY_NAME, "size": tensor.nbytes, "named_key": name})
        return len(self.data) - 1

    def _tensor(
        self, shape: Sequence[int], kind: str = "fp32", layout: Table | None = None, **fields: Any
    ) -> int:
        tensor = {
            "datatype": f"xnn_datatype_{kind}",
            "num_dims": len(shape),
            "dims": list(shape),
            "external_id": INVALID_ID,
            "id_out": len(self.tensors),
            **fields,
        }
        self.tensors.append(tensor)
        value = {"tensor_value": tensor, **layout} if layout else tensor
        value_kind = "XNNQuantizedTensorValue" if layout else "XNNTensorValue"
        self.values.append({"xvalue_union_type": value_kind, "xvalue_union": value})
        return len(self.tensors) - 1

    def _node(self, kind: str, shape: Sequence[int], **fields: Any) -> int:
        output = self._tensor(shape)
        self._emit(kind, output_id=output, **fields)
        return output

    def _emit(self, kind: str, **fields: Any) -> None:
        self.nodes.append(union("xnode_union", f"XNN{kind}", **fields))
