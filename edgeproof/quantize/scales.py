"""Choose each group's scale, and any offset, as the file will hold them."""

from functools import cache
from itertools import product

import torch
from torch import Tensor

from edgeproof.quantize.layout import Layout

CLIPPING = torch.linspace(-0.96, 2.72, 12).tolist()
"""By how many steps a group's largest weight may overshoot the range."""
NARROW_CLIPPING = torch.linspace(-0.6, 1.2, 12).tolist()
"""The same at 3 bits, where a step is a quarter of the largest weight."""
ROW_CLIPPING = torch.linspace(0.4, 4.8, 12).tolist()
"""The same where a group is a whole row, whose largest weight lies further out."""
END_CLIPPING = (0, 0.35, 0.7)
"""The same for each end by itself, in a layout with offsets."""


def integer_range(bits: int) -> tuple[int, int]:
    """The lowest and the highest integer of a symmetric layout."""
    if bits == 8:
        return -127, 127  # XNNPACK's 8-bit kernels do not take -128.
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def range_of(layout: Layout) -> tuple[int, int]:
    if layout.codebook:
        return layout.codebook[0], layout.codebook[-1]
    return (0, 2**layout.bits - 1) if layout.offsets else integer_range(layout.bits)


def nearest_(steps: Tensor, layout: Layout) -> Tensor:
    """Move each number to the nearest of the layout's integers, in place."""
    low, high = range_of(layout)
    if not layout.codebook:
        return steps.round_().clamp_(low, high)
    halves = steps.clamp_(low, high).sub_(low).mul_(2).nan_to_num_().long()
    return torch.take(_by_half_step(layout.codebook, steps.device), halves, out=steps)


@cache
def _by_half_step(codebook: tuple[int, ...], device: torch.device) -> Tensor:
    """The nearest entry for each half step of the range. A table is faster than a search."""
    middles = (half / 2 + 0.25 for half in range(2 * codebook[0], 2 * codebook[-1] + 1))
    nearest = [min(codebook, key=lambda entry: abs(entry - middle)) for middle in middles]
    return torch.tensor(nearest, dtype=torch.float32, device="cpu").to(device)


def to_integers(
    groups: Tensor, scales: Tensor, layout: Layout, offsets: Tensor | None = None
) -> Tensor:
    """The nearest integers, still as floats. The scales and offsets lack the groups' last axis."""
    shifted = groups if offsets is None else groups - offsets[..., None]
    steps = (shifted / scales.float()[..., None]).contiguous()
    return nearest_(steps, layout)


def farthest(values: Tensor) -> Tensor:
    """The element that is farthest from zero, with its sign: [..., n] -> [...]."""
    least = values.amin(-1)
    most = values.amax(-1)
    return torch.where(most > -least, most, least)


def _away_from_zero(values: Tensor, floor: float) -> Tensor:
    return values.abs().clamp(min=floor).copysign(values)


def two_levels(numbers: Tensor, layout: Layout, least: int = 1) -> tuple[Tensor, Tensor]:
    """Each block's number, [rows, blocks], and its int8 multiples, [rows, blocks, groups].

    No multiple is nearer to zero than `least`.
    """
    assert layout.block
    count = 2**layout.block_bits
    low, high = (least, count - 1) if layout.offsets else (-count // 2, count // 2 - 1)
    end = high if layout.offsets else low
    blocks = numbers.float().unflatten(-1, (-1, layout.block // layout.groups[0]))
    outer = _away_from_zero(farthest(blocks) / end, 2.0**-24)
    outer = outer.to(getattr(torch, layout.scale_type))
    inner = _away_from_zero(blocks / outer.float()[..., None], least).round().clamp(low, high)
    # The farthest is always at the end, so that the same two levels can be read from their product.
    inner.scatter_(-1, blocks.abs().argmax(-1, keepdim=True), end)
    return outer, inner.to(torch.int8)


def _multiplied_out(outer: Tensor, inner: Tensor) -> Tensor:
    return (outer.float()[..., None] * inner).flatten(-2)


def storable(scales: Tensor, layout: Layout) -> Tensor:
    """The scales as the file will hold them. Runtimes reject zero and subnormal ones."""
    if layout.block:
        return _multiplied_out(*two_levels(scales, layout))
    floor = 2.0**-20 if layout.scale_type == "float16" else 1e-20
    scales = _away_from_zero(scales, floor) if layout.signed else scales.clamp(min=floor)
    return scales.to(getattr(torch, layout.scale_type))


def storable_offsets(offsets: Tensor, layout: Layout) -> Tensor:
    """The file holds how far each is below zero."""
    return -_multiplied_out(*two_levels(offsets.clamp(max=0).abs(), layout, least=0))


def choose_scales(
    groups: Tensor, layout: Layout, importance: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A scale for each group, and any offset: [rows, groups, group size] -> [rows, groups].

    They span the group's range. Below 8 bits and with each column's `importance`, they are those
    with the least weighted error, which may clip the largest weight.
    """
    if layout.offsets:
        return _with_offsets(groups, layout, importance)
    low, high = range_of(layout)
    if layout.signed:
        spanning = farthest(groups) / low
    else:
        spanning = torch.maximum(groups.amax(-1) / high, groups.amin(-1) / low)
    if importance is None or layout.bits == 8:
        return storable(spanning, layout), None
    one_level = layout.but(block=None, scale_type="float32") if layout.block else layout
    steps_below_zero = 2 ** (layout.bits - 1)

    best = storable(spanning, one_level)
    least_error = _error(groups, best, None, layout, importance)
    for clipping in _clippings(layout):
        scales = storable(spanning * (1 - clipping / steps_below_zero), one_level)
        error = _error(groups, scales, None, layout, importance)
        best = torch.where(error < least_error, scales, best)
        least_error = torch.minimum(error, least_error)
    return storable(best, layout), None


def _clippings(layout: Layout) -> list[float]:
    if not layout.groups:
        return ROW_CLIPPING
    return NARROW_CLIPPING if layout.bits < 4 else CLIPPING


def _error(
    groups: Tensor, scales: Tensor, offsets: Tensor | None, layout: Layout, importance: Tensor
) -> Tensor:
    miss = to_integers(groups, scales, layout, offsets).mul_(scales.float()[..., None]).sub_(groups)
    if offsets is not None:
        miss += offsets[..., None]
    return miss.square_().mul_(importance).sum(-1)


def _with_offsets(
    groups: Tensor, layout: Layout, importance: Tensor | None
) -> tuple[Tensor, Tensor]:
    _, top = range_of(layout)
    lowest = groups.amin(-1).clamp(max=0)
    step = ((groups.amax(-1) - lowest) / top).clamp(min=1e-20)
    scales, offsets = step, lowest
    if importance is not None:
        least_error = torch.full_like(step, torch.inf)
        for clipping in (*product(END_CLIPPING, repeat=2), None):
            if clipping:
                tried = step * (1 - sum(clipping) / top), lowest + clipping[0] * step
            else:  # At last, the best so far is refined.
                tried = best_line(groups, to_integers(groups, scales, layout, offsets), importance)
            tried = tried[0].clamp(min=1e-20), tried[1].clamp(max=0)
            error = _error(groups, *tried, layout, importance)
            scales = torch.where(error < least_error, tried[0], scales)
            offsets = torch.where(error < least_error, tried[1], offsets)
            least_error = torch.fmin(error, least_error)
    stored = storable(scales, layout)
    # The range keeps its middle, however its scale was rounded.
    return stored, storable_offsets(offsets + (scales - stored) * top / 2, layout)


def best_line(groups: Tensor, integers: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and offsets with which these integers have the least weighted error."""
    shares = importance / importance.sum(-1, keepdim=True).clamp(min=1e-30)
    mean = (shares * integers).sum(-1)
    spread = integers - mean[..., None]
    variance = (shares * spread.square()).sum(-1).clamp(min=1e-12)
    scales = (shares * spread * groups).sum(-1) / variance
    return scales, (shares * groups).sum(-1) - scales * mean
