"""Multiply by matrices of integers with onnxruntime's plain 8-bit product.

That takes one scale a row. So 4-bit groups are spread to 8-bit rows as the file loads: they are
half the download, and as fast.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from edgeproof.formats.onnx.writing.builder import Builder, Operand
from edgeproof.formats.onnx.writing.tables import integers_in, unsigned_bytes
from edgeproof.quantize.rounding import Quantized

TOP = 127


def in_floats(b: Builder, matrix: Quantized) -> str:
    """[rows, width], which onnxruntime works out once, as it loads."""
    groups = matrix.values.unflatten(1, (-1, matrix.group))
    stored = b.cast(unsigned_bytes(groups, matrix.bits), torch.float32)
    scales = b.cast(matrix.scales[..., None], torch.float32)
    return b.op("Reshape", b.op("Mul", integers_in(b, stored, matrix.bits), scales), [0, -1])


class Products:
    def __init__(self, b: Builder) -> None:
        self.b = b

    def by(self, matrices: Sequence[Quantized], bias: Tensor) -> Callable[[str], str]:
        """Store the matrices as one. Returns what multiplies by it and adds the bias."""
        b = self.b
        signed, scales = self._stored(matrices)
        shift = b.value(bias)
        saturates = self._saturates

        def multiply(x: str) -> str:
            def by_unsigned() -> list[str]:
                unsigned = b.cast(
                    b.op("Add", b.cast(signed, torch.int32), _int32(128)), torch.uint8
                )
                middle = torch.tensor(128, dtype=torch.uint8)
                return [b.op("DynamicQuantizeMatMul", x, unsigned, scales, middle, shift)]

            def by_signed() -> list[str]:
                return [b.op("DynamicQuantizeMatMul", x, signed, scales, "", shift)]

            y = b.name("If")
            b.choose(saturates, by_unsigned, by_signed, [y], torch.float32)
            return y

        return multiply

    def _stored(self, matrices: Sequence[Quantized]) -> tuple[str, str]:
        """int8, [width, rows], and a scale for each row."""
        b = self.b
        if all(matrix.bits == 8 and matrix.scales.shape[1] == 1 for matrix in matrices):
            values = torch.cat([matrix.values for matrix in matrices])
            return b.value(values.T), b.value(torch.cat([each.scales[:, 0] for each in matrices]))
        weight = b.op("Transpose", b.concat([in_floats(b, matrix) for matrix in matrices], 0))
        peaks = b.op("ReduceMax", b.op("Abs", weight), [0], keepdims=0)
        scales = b.op("Max", b.op("Div", peaks, torch.tensor(float(TOP))), torch.tensor(1e-20))
        return b.cast(b.op("Round", b.op("Div", weight, scales)), torch.int8), scales

    @cached_property
    def _saturates(self) -> str:
        """A constant: x86 without VNNI adds pairs of signed products in 16 bits, which overflow.

        Unsigned weights give the exact sums there, in twice the time.
        """
        b = self.b
        x = torch.full((4, 32), 255, dtype=torch.uint8)
        weight = torch.full((32, 16), TOP, dtype=torch.int8)
        least = b.op("ReduceMin", b.op("MatMulInteger", x, weight), keepdims=0)
        return b.op("Less", least, _int32(32 * 255 * TOP))


def _int32(value: int) -> Operand:
    return torch.tensor(value, dtype=torch.int32)
