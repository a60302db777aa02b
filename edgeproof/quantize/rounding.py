"""Round weights to a layout, with or without a search for the best scales."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.quantize.layout import Layout

CLIPPING = torch.linspace(1.12, 0.66, 12)


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    """int8, [rows, width]."""
    scales: Tensor
    """In the layout's own type, [rows, groups]."""
    bits: int

    @property
    def group(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def rows(self, index: Tensor | slice) -> "Quantized":
        return Quantized(self.values[index], self.scales[index], self.bits)

    def dequantize(self) -> Tensor:
        groups: Tensor = self.values.unflatten(-1, (self.scales.shape[-1], -1))
        return (groups * self.scales.float()[..., None]).flatten(-2)

    def nibbles(self) -> Tensor:
        """Two 4-bit values to a byte, offset by 8, the first in the low half."""
        unsigned = (self.values + 8).view(torch.uint8)
        return unsigned[:, 0::2] | unsigned[:, 1::2] << 4


def stack(parts: Iterable[Quantized]) -> Quantized:
    values, scales, bits = zip(*((p.values, p.scales, p.bits) for p in parts), strict=True)
    return Quantized(torch.cat(values), torch.cat(scales), bits[0])


def limits(bits: int) -> tuple[int, int]:
    # XNNPACK's 8-bit kernels do not take -128.
    return (-8, 7) if bits == 4 else (-127, 127)


def storable(scales: Tensor, layout: Layout) -> Tensor:
    """Scales as the file will hold them. Runtimes reject zero and subnormal ones."""
    floor = 2.0**-20 if layout.scale_type == "float16" else 1e-20
    return scales.clamp(min=floor).to(getattr(torch, layout.scale_type))


def to_integers(weight: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (weight / scales).round_().clamp_(*limits(bits))


def choose_scales(groups: Tensor, layout: Layout, importance: Tensor | None = None) -> Tensor:
    """One scale for each of `groups[..., :]`: by range, or by least weighted error if 4-bit."""
    low, high = limits(layout.bits)
    widest = torch.maximum(groups.amax(-1) / high, groups.amin(-1) / low)
    best = storable(widest, layout)
    if importance is None or layout.bits == 8:
        return best

    def error(scales: Tensor) -> Tensor:
        step = scales.float()[..., None]
        miss = to_integers(groups, step, layout.bits).mul_(step).sub_(groups)
        return miss.square_().mul_(importance).sum(-1)

    least = error(best)
    for ratio in CLIPPING:
        scales = storable(widest * ratio, layout)
        candidate = error(scales)
        best, least = torch.where(candidate < least, scales, best), torch.minimum(candidate, least)
    return best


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

    return stack(map(round_rows, weight.split(ROWS // 8)))


def round_activations(x: Tensor) -> Tensor:
    """What a runtime's dynamic 8-bit quantisation, one range for each token, leaves of `x`."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-20)
    return (x / step).round_().mul_(step)
