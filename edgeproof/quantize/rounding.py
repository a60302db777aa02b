"""Round weights to a layout, with or without a search for the best scales."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.quantize.layout import Layout

CLIPPING = torch.linspace(-0.96, 2.72, 12).tolist()
"""By how many steps a group's largest weight may overshoot the range."""
ROW_CLIPPING = torch.linspace(0.4, 4.8, 12).tolist()
"""The same where a group is a whole row, whose largest weight lies further out."""


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    """int8, [rows, width]."""
    scales: Tensor
    """In the layout's own type, [rows, groups]. Those of two levels are multiplied out, in fp32."""
    bits: int

    @classmethod
    def empty(cls, weight: Tensor, layout: Layout) -> "Quantized":
        """Room for `weight`, to fill with `place`. Joining parts would hold a table twice."""
        rows, width = weight.shape
        dtype = torch.float32 if layout.block else getattr(torch, layout.scale_type)
        scales = weight.new_empty(rows, width // layout.group_for(width), dtype=dtype)
        return cls(weight.new_empty(rows, width, dtype=torch.int8), scales, layout.bits)

    def place(self, start: int, part: "Quantized") -> None:
        """Copy `part` into the rows from `start` on."""
        rows = slice(start, start + len(part.values))
        self.values[rows] = part.values
        self.scales[rows] = part.scales

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        return self.values.shape[1] // self.scales.shape[1]

    def rows(self, index: Tensor | slice) -> "Quantized":
        return Quantized(self.values[index], self.scales[index], self.bits)

    def parts(self) -> list["Quantized"]:
        """Its rows, in parts that are small enough to hold as floats."""
        return [self.rows(slice(at, at + ROWS)) for at in range(0, len(self.values), ROWS)]

    def dequantize(self) -> Tensor:
        """fp32, in the shape of `values`."""
        groups: Tensor = self.values.unflatten(-1, (self.scales.shape[-1], -1))
        return groups.float().mul_(self.scales.float()[..., None]).flatten(-2)

    def nibbles(self) -> Tensor:
        """uint8, [rows, width / 2]: two values to a byte, plus 8, the first in the low half."""
        unsigned = (self.values + 8).view(torch.uint8)
        return unsigned[:, 0::2] | unsigned[:, 1::2] << 4


def concatenate(parts: Iterable[Quantized], dim: int = 0) -> Quantized:
    """Matrices of one layout, joined by their rows or, with `dim=1`, by their columns."""
    parts = list(parts)
    values = torch.cat([part.values for part in parts], dim)
    scales = torch.cat([part.scales for part in parts], dim)
    return Quantized(values, scales, parts[0].bits)


def integer_range(bits: int) -> tuple[int, int]:
    """The lowest and the highest integer."""
    if bits == 8:
        return -127, 127  # XNNPACK's 8-bit kernels do not take -128.
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def farthest(values: Tensor) -> Tensor:
    """The element that is farthest from zero, with its sign: [..., n] -> [...]."""
    least = values.amin(-1)
    most = values.amax(-1)
    return torch.where(most > -least, most, least)


def _away_from_zero(values: Tensor, floor: float) -> Tensor:
    return values.abs().clamp(min=floor).copysign(values)


def two_levels(scales: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Each block's scale, [rows, blocks], and its int8 multiples, [rows, blocks, groups]."""
    assert layout.block
    blocks = scales.float().unflatten(-1, (-1, layout.block // layout.groups[0]))
    outer = _away_from_zero(farthest(blocks) / -128, 2.0**-24)
    outer = outer.to(getattr(torch, layout.scale_type))
    inner = _away_from_zero(blocks / outer.float()[..., None], 1).round().clamp(-128, 127)
    # The farthest is always -128, so that the same two levels can be read from their product.
    inner.scatter_(-1, blocks.abs().argmax(-1, keepdim=True), -128)
    return outer, inner.to(torch.int8)


def storable(scales: Tensor, layout: Layout) -> Tensor:
    """The scales as the file will hold them. Runtimes reject zero and subnormal ones."""
    if layout.block:
        outer, inner = two_levels(scales, layout)
        return (outer.float()[..., None] * inner).flatten(-2)
    floor = 2.0**-20 if layout.scale_type == "float16" else 1e-20
    scales = _away_from_zero(scales, floor) if layout.signed else scales.clamp(min=floor)
    return scales.to(getattr(torch, layout.scale_type))


def to_integers(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    """The nearest integers within the range, still as floats."""
    return (weight / scales).round_().clamp_(*integer_range(bits))


def choose_scales(groups: Tensor, layout: Layout, importance: Tensor | None = None) -> Tensor:
    """A scale for each group: [rows, groups, group size] -> [rows, groups].

    It spans the group's range. Below 8 bits and with each column's `importance`, it is the one
    with the least weighted error, which may clip the largest weight.
    """
    low, high = integer_range(layout.bits)
    if layout.signed:
        spanning = farthest(groups) / low
    else:
        spanning = torch.maximum(groups.amax(-1) / high, groups.amin(-1) / low)
    if importance is None or layout.bits == 8:
        return storable(spanning, layout)
    one_level = layout.but(block=None, scale_type="float32") if layout.block else layout

    def error_of(scales: Tensor) -> Tensor:
        step = scales.float()[..., None]
        miss = to_integers(groups, step, layout.bits).mul_(step).sub_(groups)
        return miss.square_().mul_(importance).sum(-1)

    best = storable(spanning, one_level)
    least_error = error_of(best)
    for clipping in CLIPPING if layout.groups else ROW_CLIPPING:
        scales = storable(spanning * (1 + clipping / low), one_level)
        error = error_of(scales)
        best = torch.where(error < least_error, scales, best)
        least_error = torch.minimum(error, least_error)
    return storable(best, layout)


def rows_at_once(weight: Tensor) -> int:
    """How many rows to round together: what stays in a CPU's cache, or keeps a GPU busy."""
    return max(16, (2**17 if weight.is_cpu else 2**24) // weight.shape[1])


def round_to(weight: Tensor, layout: Layout, importance: Tensor | None = None) -> Quantized:
    """`weight` rounded to nearest. With each column's `importance`, the scales are searched for."""
    group = layout.group_for(weight.shape[1])
    if importance is not None:
        importance = importance.view(-1, group)

    def round_rows(rows: Tensor) -> Quantized:
        groups = rows.float().unflatten(1, (-1, group))
        scales = choose_scales(groups, layout, importance)
        values = to_integers(groups, scales.float()[..., None], layout.bits)
        return Quantized(values.flatten(1).to(torch.int8), scales, layout.bits)

    matrix = Quantized.empty(weight, layout)
    count = rows_at_once(weight)
    for start in range(0, len(weight), count):
        matrix.place(start, round_rows(weight[start : start + count]))
    return matrix


def round_activations(x: Tensor, group: int | None = None) -> Tensor:
    """What a runtime's dynamic 8-bit quantisation leaves of `x`, by groups or by whole tokens."""
    if group:
        groups: Tensor = x.unflatten(-1, (-1, group))
        step = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20)
        return (groups / step).round_().mul_(step).flatten(-2)
    low = x.amin(-1, keepdim=True).clamp(max=0)
    high = x.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-20)
    return (x / step).round_().mul_(step)
