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


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    """int8, [rows, width]."""
    scales: Tensor
    """In the layout's own type, [rows, groups]. Those of two levels are multiplied out, in fp32."""
    bits: int

    @classmethod
    def empty(cls, weight: Tensor, layout: Layout) -> "Quantized":
        """To be filled part by part, since joining parts would hold a large table twice."""
        rows, width = weight.shape
        dtype = torch.float32 if layout.block else getattr(torch, layout.scale_type)
        scales = weight.new_empty(rows, width // layout.group_for(width), dtype=dtype)
        return cls(weight.new_empty(rows, width, dtype=torch.int8), scales, layout.bits)

    def place(self, start: int, part: "Quantized") -> None:
        rows = slice(start, start + len(part.values))
        self.values[rows], self.scales[rows] = part.values, part.scales

    @property
    def group(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def rows(self, index: Tensor | slice) -> "Quantized":
        return Quantized(self.values[index], self.scales[index], self.bits)

    def parts(self) -> list["Quantized"]:
        return [self.rows(slice(at, at + ROWS)) for at in range(0, len(self.values), ROWS)]

    def dequantize(self) -> Tensor:
        groups: Tensor = self.values.unflatten(-1, (self.scales.shape[-1], -1))
        return groups.float().mul_(self.scales.float()[..., None]).flatten(-2)

    def nibbles(self) -> Tensor:
        """Two 4-bit values to a byte, offset by 8, the first in the low half."""
        unsigned = (self.values + 8).view(torch.uint8)
        return unsigned[:, 0::2] | unsigned[:, 1::2] << 4


def stack(parts: Iterable[Quantized]) -> Quantized:
    values, scales, bits = zip(*((p.values, p.scales, p.bits) for p in parts), strict=True)
    return Quantized(torch.cat(values), torch.cat(scales), bits[0])


def limits(bits: int) -> tuple[int, int]:
    # XNNPACK's 8-bit kernels do not take -128.
    return (-127, 127) if bits == 8 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def farthest(values: Tensor) -> Tensor:
    """The element of the last axis that is farthest from zero."""
    least, most = values.amin(-1), values.amax(-1)
    return torch.where(most > -least, most, least)


def _at_least(values: Tensor, floor: float) -> Tensor:
    return values.abs().clamp(min=floor).copysign(values)


def two_levels(scales: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Each block's scale, [rows, blocks], and its int8 multiples, [rows, blocks, groups]."""
    assert layout.block
    blocks = scales.float().unflatten(-1, (-1, layout.block // layout.groups[0]))
    outer = _at_least(farthest(blocks) / -128, 2.0**-24).to(getattr(torch, layout.scale_type))
    inner = _at_least(blocks / outer.float()[..., None], 1).round().clamp(-128, 127)
    # The farthest is always -128, so that the same two levels can be read from their product.
    inner.scatter_(-1, blocks.abs().argmax(-1, keepdim=True), -128)
    return outer, inner.to(torch.int8)


def storable(scales: Tensor, layout: Layout) -> Tensor:
    """Scales as the file will hold them. Runtimes reject zero and subnormal ones."""
    if layout.block:
        outer, inner = two_levels(scales, layout)
        return (outer.float()[..., None] * inner).flatten(-2)
    floor = 2.0**-20 if layout.scale_type == "float16" else 1e-20
    scales = _at_least(scales, floor) if layout.signed else scales.clamp(min=floor)
    return scales.to(getattr(torch, layout.scale_type))


def to_integers(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (weight / scales).round_().clamp_(*limits(bits))


def choose_scales(groups: Tensor, layout: Layout, importance: Tensor | None = None) -> Tensor:
    """One scale for each of `groups[..., :]`: by range, or below 8 bits by least weighted error."""
    low, high = limits(layout.bits)
    if layout.signed:
        widest = farthest(groups) / low
    else:
        widest = torch.maximum(groups.amax(-1) / high, groups.amin(-1) / low)
    if importance is None or layout.bits == 8:
        return storable(widest, layout)
    alone = layout.but(block=None, scale_type="float32") if layout.block else layout

    def error(scales: Tensor) -> Tensor:
        step = scales.float()[..., None]
        miss = to_integers(groups, step, layout.bits).mul_(step).sub_(groups)
        return miss.square_().mul_(importance).sum(-1)

    least = error(best := storable(widest, alone))
    for clipping in CLIPPING if layout.groups else ROW_CLIPPING:
        scales = storable(widest * (1 + clipping / low), alone)
        candidate = error(scales)
        best, least = torch.where(candidate < least, scales, best), torch.minimum(candidate, least)
    return storable(best, layout)


def rows_at_once(weight: Tensor) -> int:
    """As many as stay in a CPU's cache. A GPU needs more to be busy."""
    return max(16, (2**17 if weight.is_cpu else 2**24) // weight.shape[1])


def round_to(weight: Tensor, layout: Layout, importance: Tensor | None = None) -> Quantized:
    """Round to nearest. With each column's `importance`, search for the scales as well."""
    group = layout.group_for(weight.shape[1])
    if importance is not None:
        importance = importance.view(-1, group)

    def round_rows(rows: Tensor) -> Quantized:
        groups = rows.float().unflatten(1, (-1, group))
        scales = choose_scales(groups, layout, importance)
        values = to_integers(groups, scales.float()[..., None], layout.bits)
        return Quantized(values.flatten(1).to(torch.int8), scales, layout.bits)

    matrix, count = Quantized.empty(weight, layout), rows_at_once(weight)
    for start in range(0, len(weight), count):
        matrix.place(start, round_rows(weight[start : start + count]))
    return matrix


def round_activations(x: Tensor, group: int | None = None) -> Tensor:
    """What a runtime's dynamic 8-bit quantisation leaves of `x`, by groups or by whole tokens."""
    if group:
        groups: Tensor = x.unflatten(-1, (-1, group))
        step = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20)
        return (groups / step).round_().mul_(step).flatten(-2)
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-20)
    return (x / step).round_().mul_(step)
