"""Find the integers and scales of weights that were quantised before, as by training for 4 bits.

Choosing new scales would round them a second time, and lose what that training gained.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgeproof.quantize.inventory import Matrix, Part
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, rows_at_once
from edgeproof.quantize.scales import (
    best_line,
    farthest,
    range_of,
    storable,
    storable_offsets,
    to_integers,
)
from edgeproof.quantize.size import Choice, SizeLimit, SizeModel
from edgeproof.quantize.store import Weights

KEPT = "source grid"
TOLERANCE = 2.0**-7
"""Relative to each weight: its own rounding to bf16, and its scale's."""
TWO_LEVEL_TOLERANCE = 2.0**-7.5
"""Relative to all the weights, since 16-bit floats leave a few scales of two levels in doubt."""
FIRST_ROWS = 4
"""A few rows rule out nearly every matrix."""


def keep_grids(sizes: SizeModel, weights: Weights, limit: SizeLimit) -> tuple[Choice, str | None]:
    """Store and pin the matrices that lie on a grid. Returns their layouts, and a user's note."""
    scheme = sizes.scheme
    kept: Choice = {}
    block_layouts = sorted((*scheme.for_grids, *scheme.blocks), key=lambda layout: layout.bits)
    for unit in sizes.units:
        kept |= _store_on_grid(unit.matrices, block_layouts, weights, scheme.fused)
    for table in sizes.inventory.tables:
        layouts = list(sizes.layouts.get(table.name, ()))
        if table.is_head and scheme.two_stage_head:
            layouts += scheme.for_grids
        elif (
            len(layouts) > 1
        ):  # Of two layouts of one size, the allocation may be offered only one.
            layouts = list(
                scheme.other_tables if table.part == Part.OTHER_TABLES else scheme.tables
            )
        kept |= _store_on_grid([table], layouts, weights, scheme.fused)
    if not kept:
        return kept, None

    widths = sorted({layout.bits for layout in kept.values()})
    bits = " and ".join(f"{width}-bit" for width in widths)
    grid = f"the source's own {bits} grid in {len(kept)} of {len(sizes.matrices)} matrices"
    choice = sizes.narrowest | kept
    if choice != sizes.narrowest and min(sizes.spare_bits(choice, limit)) < 0:
        size = sizes.download_mb(choice)
        return {}, f"Did not keep {grid}: that needs max_size: {size * 1.001:.4g} or more."
    sizes.pin(kept)
    return kept, f"Kept {grid}."


def _store_on_grid(
    matrices: Sequence[Matrix], layouts: Sequence[Layout], weights: Weights, fused: bool
) -> Choice:
    """Store each in the first layout that holds it, or all of them if they are `fused`.

    It is all or none, since a unit's matrices share their input's scales.
    """
    found: dict[str, Quantized] = {}
    for together in [matrices] if fused else [[matrix] for matrix in matrices]:
        attempts = (_all_on_grid(together, layout, weights) for layout in layouts)
        integers = next(filter(None, attempts), None)
        if not integers:
            return {}
        found |= integers
    for name, matrix in found.items():
        weights.put_matrix(name, matrix)
    return {name: matrix.layout for name, matrix in found.items()}


def _all_on_grid(
    matrices: Sequence[Matrix], layout: Layout, weights: Weights
) -> dict[str, Quantized] | None:
    found = {}
    for matrix in matrices:
        fits = layout.fits(matrix.expert_width)
        integers = on_grid(weights.source(matrix.weight), layout) if fits else None
        if integers is None:
            return None
        found[matrix.name] = integers
    return found


def on_grid(weight: Tensor, layout: Layout) -> Quantized | None:
    """The matrix as the layout holds it, if that loses only what 16-bit floats do."""
    if layout.codebook or not _read_rows(weight[:FIRST_ROWS], layout):
        return None
    matrix = Quantized.empty(weight, layout)
    count = rows_at_once(weight) // 8
    for start in range(0, len(weight), count):
        part = _read_rows(weight[start : start + count], layout)
        if part is None:
            return None
        matrix.place(start, part)
    return matrix


def _read_rows(weight: Tensor, layout: Layout) -> Quantized | None:
    groups = weight.float().unflatten(1, (-1, layout.group_for(weight.shape[1])))
    if layout.block:
        read = _with_offsets if layout.offsets else _in_two_levels
        matrix = read(groups, layout)
        error = (matrix.dequantize() - weight).norm()
        return matrix if error <= TWO_LEVEL_TOLERANCE * groups.norm() else None
    candidates = _candidate_scales(groups, layout)
    error = _misses(groups, candidates, layout)
    matches = (error <= TOLERANCE * groups.abs()).all(-1)  # [candidates, rows, groups]
    if not matches.any(0).all():
        return None
    best = error.sum(-1).masked_fill(~matches, torch.inf).argmin(0, keepdim=True)
    return Quantized.nearest(groups, layout, candidates.gather(0, best)[0])


def _misses(groups: Tensor, scales: Tensor, layout: Layout) -> Tensor:
    return (to_integers(groups, scales, layout) * scales.float()[..., None] - groups).abs()


def _in_two_levels(groups: Tensor, layout: Layout) -> Quantized:
    candidates = _candidate_scales(groups, layout.but(block=None, scale_type="float32"))
    best = _misses(groups, candidates, layout).sum(-1).argmin(0, keepdim=True)
    return Quantized.nearest(groups, layout, storable(candidates.gather(0, best)[0], layout))


def _with_offsets(groups: Tensor, layout: Layout) -> Quantized:
    """A group's weights give its step, but not how many steps lie below the lowest of them."""
    _, top = range_of(layout)
    lowest, highest = groups.aminmax(dim=-1)
    spans = torch.arange(top, top // 2, -1)[:, None, None]
    steps = ((highest - lowest) / spans).clamp(min=1e-20)  # [spans, rows, groups]
    integers = to_integers(groups, steps, layout, lowest)
    steps, starts = best_line(groups, integers, torch.ones(groups.shape[-1]))
    error = (integers * steps[..., None] + starts[..., None] - groups).square().sum(-1)
    best = error.argmin(0, keepdim=True)
    step, start, span = (
        each.expand_as(error).gather(0, best)[0] for each in (steps, starts, spans)
    )

    assert layout.block
    below = torch.arange(top // 2 + 1)[:, None, None]
    tried = (start - below * step).unflatten(-1, (-1, layout.block // groups.shape[-1]))
    too_high = (below + span > top).view_as(tried)  # [below, rows, blocks, groups]
    # A block's farthest offset, which may be any group's, is the most of its units.
    most = 2**layout.block_bits - 1
    units = tried[:3].permute(0, 3, 1, 2).flatten(0, 1)[..., None].clamp(max=-1e-20) / -most
    multiples = tried[:, None] / -units
    misses = (multiples - multiples.round().clamp(0, most)).abs() * units
    least, chosen = misses.masked_fill(too_high[:, None], torch.inf).min(0)
    unit = least.square().sum(-1, keepdim=True).argmin(0, keepdim=True).expand_as(tried[:1])
    offsets = storable_offsets(tried.gather(0, chosen.gather(0, unit))[0].flatten(1), layout)
    return Quantized.nearest(groups, layout, storable(step, layout), offsets)


def _candidate_scales(groups: Tensor, layout: Layout) -> Tensor:
    """[candidates, rows, groups]: two for each integer that a group's largest weight may be."""
    low, high = range_of(layout)
    # It is near the end of the range, or of a narrower grid's, which lies within a wider one.
    near_end = range(max(high - 3, 1), 1 - low)
    levels = sorted({*range(1, min(-low, 16) + 1), *near_end}, reverse=True)
    peak = -farthest(groups) if layout.signed else farthest(groups).abs()
    by_peak = peak / torch.tensor(levels)[:, None, None]
    values = (groups / by_peak[..., None]).nan_to_num().round()  # [levels, rows, groups, size]
    by_least_squares = (groups * values).sum(-1) / values.square().sum(-1).clamp(min=1)
    return storable(torch.stack((by_peak, by_least_squares), 1).flatten(0, 1), layout)
