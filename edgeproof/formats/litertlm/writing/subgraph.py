"""One TFLite subgraph, built an operator at a time. Every shape is fixed and has at most 4 axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from edgeproof.formats.litertlm.writing.tflite import Model

FLOAT: int = schema.TensorType.FLOAT32
INT: int = schema.TensorType.INT32
BOOL: int = schema.TensorType.BOOL
Shape = tuple[int, ...]
BINARY_OPTIONS = {"ADD": "AddOptions", "SUB": "SubOptions", "MUL": "MulOptions"}
BINARY_OPTIONS |= {"DIV": "DivOptions"}
COMPARISONS = ("EQUAL", "GREATER", "LESS")


@dataclass(frozen=True)
class Value:
    index: int
    shape: Shape
    type: int


Operand = Value | torch.Tensor | float | Sequence[int]
"""Anything but a `Value` is a constant."""


def options(name: str, **fields: Any) -> Any:
    return getattr(schema, f"{name}T")(**fields)


class Subgraph:
    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self.index = len(model.subgraphs)
        self.table = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[], name=name)
        model.subgraphs.append(self.table)
        self.inputs: dict[str, Value] = {}
        self._constants: dict[tuple[int, Shape, int], Value] = {}

    def tensor(self, shape: Sequence[int], type: int = FLOAT, **fields: Any) -> Value:
        self.table.tensors.append(schema.TensorT(shape=shape, type=type, hasRank=True, **fields))
        return Value(len(self.table.tensors) - 1, tuple(shape), type)

    def input(self, name: str, shape: Shape, type: int = FLOAT) -> Value:
        if name not in self.inputs:
            self.inputs[name] = self.tensor(shape, type, name=f"{self.name}_{name}")
            self.table.inputs.append(self.inputs[name].index)
        return self.inputs[name]

    def publish(self, outputs: Mapping[str, Value]) -> None:
        """End the subgraph, as a signature of its name."""
        for name, value in outputs.items():
            self.table.tensors[value.index].name = f"{self.name}_{name}_output"
            self.table.outputs.append(value.index)
        signature = schema.SignatureDefT(
            _named(self.inputs), _named(outputs), self.name, self.index
        )
        self.model.signatures.append(signature)

    def constant(self, numbers: Operand, type: int = FLOAT) -> Value:
        if isinstance(numbers, Value):
            return numbers
        dtype = torch.int32 if type == INT else torch.float32
        array = torch.as_tensor(numbers).detach().to(dtype).numpy()
        key = (self.model.buffer(array.tobytes()), array.shape, type)
        if key not in self._constants:
            self._constants[key] = self.tensor(array.shape, type, buffer=key[0])
        return self._constants[key]

    def op(
        self,
        operator: str,
        inputs: Sequence[Value | None],
        shape: Sequence[int],
        type: int = FLOAT,
        settings: Any = None,
    ) -> Value:
        """An optional input that is left out is None."""
        output = self.tensor(shape, type)
        made = schema.OperatorT(
            opcodeIndex=self.model.code(operator),
            inputs=[each.index if each else -1 for each in inputs],
            outputs=[output.index],
        )
        if settings:
            kind = settings.__class__.__name__.removesuffix("T")
            made.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            made.builtinOptions = settings
        self.table.operators.append(made)
        return output

    def composite(
        self,
        name: str,
        attributes: Mapping[str, float],
        spelt_out: Callable[..., Value],
        *inputs: Value,
    ) -> Value:
        """An operator that a backend may have one kernel for. It has its first input's shape.

        Any other backend runs `spelt_out`, which takes a subgraph and the inputs.
        """
        key = (name, *attributes.items(), *(each.shape for each in inputs))
        if key not in self.model.decompositions:
            inner = Subgraph(self.model, f"{name}.impl_{len(self.model.subgraphs)}")
            given = (inner.input(str(at), each.shape, each.type) for at, each in enumerate(inputs))
            inner.table.outputs.append(spelt_out(inner, *given).index)
            self.model.decompositions[key] = inner.index
        output = self.op("STABLEHLO_COMPOSITE", inputs, inputs[0].shape)
        made = self.table.operators[-1]
        made.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
        made.builtinOptions2 = schema.StableHLOCompositeOptionsT(
            name=name,
            decompositionSubgraphIndex=self.model.decompositions[key],
            compositeAttributes=np.frombuffer(flexbuffers.Dumps(dict(attributes)), np.uint8),
        )
        return output

    def unary(self, operator: str, x: Value) -> Value:
        return self.op(operator, [x], x.shape, x.type)

    def binary(self, operator: str, x: Operand, y: Operand) -> Value:
        type = next(each.type for each in (x, y) if isinstance(each, Value))
        inputs = [self.constant(x, type), self.constant(y, type)]
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        settings = options(BINARY_OPTIONS[operator]) if operator in BINARY_OPTIONS else None
        return self.op(operator, inputs, shape, BOOL if operator in COMPARISONS else type, settings)

    def add(self, x: Operand, y: Operand) -> Value:
        return self.binary("ADD", x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.binary("SUB", x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.binary("MUL", x, y)

    def clamp(self, x: Value, low: float | None, high: float | None) -> Value:
        if low is not None:
            x = self.binary("MAXIMUM", x, low)
        if high is not None:
            x = self.binary("MINIMUM", x, high)
        return x

    def cast(self, x: Value, type: int) -> Value:
        return self.op("CAST", [x], x.shape, type)

    def reshape(self, x: Value, *shape: int) -> Value:
        if shape == x.shape:
            return x
        return self.op("RESHAPE", [x, self.constant(shape, INT)], shape, x.type)

    def transpose(self, x: Value, *order: int) -> Value:
        shape = [x.shape[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, *shape)
        return self.op("TRANSPOSE", [x, self.constant(order, INT)], shape, x.type)

    def slice(self, x: Value, start: int, size: int, axis: int = -1) -> Value:
        if size == x.shape[axis]:
            return x
        starts = [0] * len(x.shape)
        starts[axis] = start
        shape = _with(x.shape, axis, size)
        inputs = [x, self.constant(starts, INT), self.constant(shape, INT)]
        return self.op("SLICE", inputs, shape, x.type)

    def concat(self, parts: Sequence[Value], axis: int = -1) -> Value:
        first = parts[0]
        if len(parts) == 1:
            return first
        shape = _with(first.shape, axis, sum(part.shape[axis] for part in parts))
        settings = options("ConcatenationOptions", axis=axis % len(shape))
        return self.op("CONCATENATION", parts, shape, first.type, settings)

    def tile(self, x: Value, times: int, axis: int = -1) -> Value:
        if times == 1:
            return x
        multiples = self.constant(_with((1,) * len(x.shape), axis, times), INT)
        return self.op("TILE", [x, multiples], _with(x.shape, axis, times * x.shape[axis]), x.type)

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        shape = _with(x.shape, axis, math.prod(indices.shape))
        return self.op("GATHER", [x, indices], shape, x.type, options("GatherOptions", axis=axis))

    def look_up(self, table: Value, indices: Value) -> Value:
        """[indices, the table's width], in floats."""
        return self.op("EMBEDDING_LOOKUP", [indices, table], (*indices.shape, table.shape[1]))

    def reduce(self, operator: str, x: Value, axis: int = -1) -> Value:
        inputs = [x, self.constant([axis % len(x.shape)], INT)]
        settings = options("ReducerOptions", keepDims=True)
        return self.op(operator, inputs, _with(x.shape, axis, 1), x.type, settings)

    def linear(self, x: Value, weight: Operand) -> Value:
        """`weight` is [outputs, inputs]. If it is of integers, `x` is rounded to 8 bits."""
        matrix = self.constant(weight)
        settings = options(
            "FullyConnectedOptions", keepNumDims=True, asymmetricQuantizeInputs=matrix.type != FLOAT
        )
        shape = _with(x.shape, -1, matrix.shape[0])
        return self.op("FULLY_CONNECTED", [x, matrix, None], shape, FLOAT, settings)

    def matmul(self, x: Value, y: Value, transposed: bool = False) -> Value:
        shape = _with(x.shape, -1, y.shape[-2 if transposed else -1])
        settings = options("BatchMatMulOptions", adjY=transposed)
        return self.op("BATCH_MATMUL", [x, y], shape, FLOAT, settings)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    changed = list(shape)
    changed[axis] = size
    return tuple(changed)


def _named(values: Mapping[str, Value]) -> list[Any]:
    return [schema.TensorMapT(name, value.index) for name, value in values.items()]
