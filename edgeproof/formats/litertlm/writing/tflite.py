"""A TFLite flatbuffer, with its weights after it, so that it may be over 2 GB."""

import struct
from collections.abc import Iterator
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgeproof.formats.litertlm.container import Pieces

SCHEMA_VERSION = 3
ALIGNMENT = 64
OFFSET_FIELD = 6
"""Where a `Buffer`'s table of fields has its `offset`."""
KERNEL_SLACK = 128
"""XNNPACK's kernels may read past a tensor's end."""


class Shared:
    """A table that is written once, however many others point to it."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.offset: int | None = None

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.offset is None:
            self.offset = self.table.Pack(builder)
        return self.offset


class RowScales:
    """Quantisation with one scale a row. Matrices of one height share their zero points."""

    def __init__(self, scales: np.ndarray, zero_points: dict[int, int]) -> None:
        self.scales = scales
        self.zero_points = zero_points

    def Pack(self, builder: flatbuffers.Builder) -> int:
        rows = len(self.scales)
        if rows not in self.zero_points:
            self.zero_points[rows] = builder.CreateNumpyVector(np.zeros(rows, np.int64))
        scales = builder.CreateNumpyVector(self.scales)
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scales)
        schema.QuantizationParametersAddZeroPoint(builder, self.zero_points[rows])
        return int(schema.QuantizationParametersEnd(builder))


class Model:
    def __init__(self) -> None:
        self.subgraphs: list[Any] = []
        self.signatures: list[Any] = []
        self.decompositions: dict[object, int] = {}
        """The subgraph that spells out each composite operator."""
        self._codes: dict[int, int] = {}
        self._buffers = [schema.BufferT()]
        self._by_content: dict[bytes, int] = {}
        self._pieces: list[Pieces] = []
        self._zero_points: dict[int, int] = {}

    def code(self, operator: str) -> int:
        """The index of a builtin operator, by the schema's name for it."""
        builtin = getattr(schema.BuiltinOperator, operator)
        return self._codes.setdefault(builtin, len(self._codes))

    def buffer(self, content: bytes) -> int:
        if content not in self._by_content:
            self._by_content[content] = self.streamed(len(content), lambda: iter([content]))
        return self._by_content[content]

    def streamed(self, size: int, pieces: Pieces) -> int:
        """A buffer whose bytes are made only as they are written."""
        self._buffers.append(schema.BufferT(offset=1, size=size))  # An offset of 0 has no field.
        self._pieces.append(pieces)
        return len(self._buffers) - 1

    def row_scales(self, scales: np.ndarray) -> Shared:
        return Shared(RowScales(scales, self._zero_points))

    def pieces(self) -> Iterator[bytes]:
        """The model's bytes. It can be written once."""
        flatbuffer = self._flatbuffer()
        flatbuffer += bytes(-len(flatbuffer) % ALIGNMENT)
        root = schema.Model.GetRootAs(flatbuffer)
        offset = len(flatbuffer)
        for index, buffer in enumerate(self._buffers[1:], 1):
            table = root.Buffers(index)._tab
            struct.pack_into("<Q", flatbuffer, table.Pos + table.Offset(OFFSET_FIELD), offset)
            offset += buffer.size + -buffer.size % ALIGNMENT
        yield bytes(flatbuffer)
        for buffer, pieces in zip(self._buffers[1:], self._pieces, strict=True):
            yield from pieces()
            yield bytes(-buffer.size % ALIGNMENT)
        yield bytes(KERNEL_SLACK)

    def _flatbuffer(self) -> bytearray:
        newer = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        codes = [
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, newer), builtinCode=code)
            for code in self._codes
        ]
        model = schema.ModelT(
            version=SCHEMA_VERSION,
            operatorCodes=codes,
            subgraphs=self.subgraphs,
            buffers=self._buffers,
            signatureDefs=self.signatures,
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytearray(builder.Output())
