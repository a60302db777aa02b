"""Find the integers and scales of weights that were quantised before, as by training for 4 bits.

Choosing new scales would round them a second time, and lose what that training gained.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgeproof.quantize.inventory import Matrix
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import (
    Quantized,
    farthest,
    integer_range,
    rows_at_once,
    storable,
    to_integers,
)
from edgeproof.quantize.size import Choice, SizeLimit, SizeModel
from edgeproof.quantize.store import Weights

KEPT = "source grid"
TOLERANCE = 2.0**-7
"""Relative to each weight: its own rounding to bf16, and its scale's."""
FIRST_ROWS = 4
"""A few rows rule out nearly every matrix."""


def keep_grids(sizes: SizeModel, weights: Weights, limit: SizeLimit) -> tuple[Choice, str | None]:
    """Store and pin the matrices that lie on a grid. Returns their layouts, and a user's note."""
    scheme = sizes.scheme
    kept: Choice = {}
    block_layouts = sorted((*scheme.for_grids, *scheme.blocks), key=lambda layout: layout.bits)
    for unit in sizes.units:
        kept |= _store_on_grid(unit.matrices, block_layouts, weights)
    for table in sizes.inventory.tables:
        layouts = list(sizes.layouts.get(table.name, ()))
        if table.is_head and scheme.two_stage_head:
            layouts += scheme.for_grids
        kept |= _store_on_grid([table], layouts, weights)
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
    matrices: Sequence[Matrix], layouts: Sequence[Layout], weights: Weights
) -> Choice:
    """Store them in the first layout that holds them all, and return it for each, if one does.

    It is all or none, since a unit's matrices share their input's scales.
    """
    for layout in layouts:
        found = {}
        for matrix in matrices:
            fits = layout.fits(matrix.expert_width)
            integers = on_grid(weights.source(matrix.weight), layout) if fits else None
            if integers is None:
                break
            found[matrix.name] = integers
        if len(found) == len(matrices):
            for name, integers in found.items():
                weights.put_matrix(name, integers)
            return dict.fromkeys(found, layout)
    return {}


def on_grid(weight: Tensor, layout: Layout) -> Quantized | None:
    """The matrix as the layout holds it, if that loses only what 16-bit floats do."""
    if layout.block or not _read_rows(weight[:FIRST_ROWS], layout):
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
    candidates = _candidate_scales(groups, layout)
    steps = candidates.float()[..., None]
    error = (to_integers(groups, steps, layout.bits) * steps - groups).abs()
    matches = (error <= TOLERANCE * groups.abs()).all(-1)  # [candidates, rows, groups]
    if not matches.any(0).all():
        return None
    best = error.sum(-1).masked_fill(~matches, torch.inf).argmin(0, keepdim=True)
    scales = candidates.gather(0, best)[0]
    values = to_integers(groups, scales.float()[..., None], layout.bits)
    return Quantized(values.flatten(1).to(torch.int8), scales, layout.bits)


def _candidate_scales(groups: Tensor, layout: Layout) -> Tensor:
    """[candidates, rows, groups]: two for each integer that a group's largest weight may be."""
    low, high = integer_range(layout.bits)
    # It is near the end of the range, or of a narrower grid's, which lies within a wider one.
    levels = sorted({*range(1, min(-low, 16) + 1), *range(high - 3, 1 - low)}, reverse=True)
    peak = -farthest(groups) if layout.signed else farthest(groups).abs()
    by_peak = peak / torch.tensor(levels)[:, None, None]
    values = (groups / by_peak[..., None]).nan_to_num().round()  # [levels, rows, groups, size]
    by_least_squares = (groups * values).sum(-1) / values.square().sum(-1).clamp(min=1)
    return storable(torch.stack((by_peak, by_least_squares), 1).flatten(0, 1), layout)
