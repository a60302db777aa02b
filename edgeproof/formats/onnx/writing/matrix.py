"""Store a matrix and multiply by it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.formats.onnx.writing.builder import Builder, Operand
from edgeproof.quantize.rounding import Quantized

PIECE_WEIGHTS = 2**24
"""WASM expands a whole MatMulNBits to fp32 for each call, so large matrices go in pieces."""
LARGEST_BLOCK = 128
INT8_ACTIVATIONS = 4
"""The `accuracy_level` that selects the fast kernels."""


@dataclass(frozen=True)
class Packed:
    """Rows of integers, as MatMulNBits takes them."""

    values: str
    """uint8, [rows, blocks, bytes]."""
    scales: str
    """[rows, blocks]."""
    rows: int
    width: int
    bits: int
    block: int


@dataclass(frozen=True)
class Floats:
    values: str
    """[rows, width]."""
    rows: int
    width: int


def spans(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows of equal length, but for the last."""
    pieces = math.ceil(rows * width / PIECE_WEIGHTS)
    step = math.ceil(rows / pieces / 16) * 16
    return (slice(start, start + step) for start in range(0, rows, step))


def columns(matrix: Quantized | Tensor, span: slice) -> Quantized | Tensor:
    if isinstance(matrix, Tensor):
        return matrix[:, span]
    return matrix.columns(span, slice(span.start // matrix.group, span.stop // matrix.group))


def block_of(matrix: Quantized) -> int:
    """How many weights share a scale in the file, and how many inputs do in its kernels."""
    return math.gcd(matrix.group, LARGEST_BLOCK)


def pack(b: Builder, matrix: Quantized, dtype: torch.dtype) -> Packed:
    rows, width = matrix.values.shape
    block = block_of(matrix)
    unsigned = matrix.nibbles() if matrix.bits == 4 else matrix.values.view(torch.uint8) ^ 128
    scales = matrix.scales.repeat_interleave(matrix.group // block, 1)
    return Packed(
        values=b.value(unsigned.view(rows, width // block, -1)),
        scales=b.value(scales) if scales.dtype == dtype else b.cast(scales, dtype),
        rows=rows,
        width=width,
        bits=matrix.bits,
        block=block,
    )


def store(b: Builder, matrix: Quantized | Tensor, dtype: torch.dtype) -> list[Packed | Floats]:
    if isinstance(matrix, Quantized):
        return [pack(b, matrix.rows(span), dtype) for span in spans(*matrix.values.shape)]
    pieces = (matrix[span] for span in spans(*matrix.shape))
    return [Floats(b.value(piece.to(dtype)), *piece.shape) for piece in pieces]


def multiply(b: Builder, x: Operand, piece: Packed | Floats) -> str:
    """[batch, tokens, width] to [batch, tokens, rows]."""
    if isinstance(piece, Floats):
        # Gemm takes the matrix as Gather does, so that a tied table is stored once.
        y = b.op("Gemm", b.op("Reshape", x, [-1, piece.width]), piece.values, transB=1)
        return b.op("Reshape", y, b.op("Concat", b.op("Shape", x, end=2), [piece.rows], axis=0))
    return b.op(
        "MatMulNBits",
        x,
        piece.values,
        piece.scales,
        K=piece.width,
        N=piece.rows,
        bits=piece.bits,
        block_size=piece.block,
        accuracy_level=INT8_ACTIVATIONS,
    )
