"""Find the integers and scales of weights that were quantised before, as by training for 4 bits.

Choosing new scales would round them a second time, and lose what that training gained.
"""

from itertools import takewhile

import torch
from torch import Tensor

from edgeproof.quantize.allocation import Allocation, Ceiling, Choice
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import (
    Quantized,
    farthest,
    limits,
    rows_at_once,
    storable,
    to_integers,
)
from edgeproof.quantize.store import Weights

KEPT = "source grid"
TOLERANCE = 2.0**-7
"""Of each weight: its own rounding to bf16, and its scale's."""
FIRST = 4
"""A few rows rule out nearly every matrix."""


def keep_grids(
    allocation: Allocation, weights: Weights, ceiling: Ceiling
) -> tuple[Choice, str | None]:
    """Store and pin the matrices that lie on a grid. Returns them, and what to tell the user."""
    scheme, kept = allocation.scheme, Choice()
    grids = sorted((*scheme.for_grids, *scheme.ladder), key=lambda layout: layout.bits)
    choices = [([layer.name for layer in unit.layers], grids) for unit in allocation.units]
    for name, table in allocation.tables.items():
        two_stages = scheme.head and name == allocation.graph.head.name
        choices.append(([name], [*table.ladder, *(scheme.for_grids if two_stages else ())]))
    for names, layouts in choices:  # A unit's layers share their input's scales, so all or none.
        for layout in layouts:
            sources = (weights.source(allocation.matrices[name].weight) for name in names)
            found = list(takewhile(bool, (on_grid(weight, layout) for weight in sources)))
            if len(found) == len(names):
                for name, matrix in zip(names, filter(None, found), strict=True):
                    weights.put_matrix(name, matrix)
                    kept[name] = layout
                break
    if not kept:
        return kept, None
    bits = " and ".join(f"{bits}-bit" for bits in sorted({each.bits for each in kept.values()}))
    grid = f"the source's own {bits} grid in {len(kept)} of {len(allocation.matrices)} matrices"
    choice = allocation.smallest | kept
    if choice != allocation.smallest and min(allocation.spare(choice, ceiling)) < 0:
        size = sum(allocation.sizes_mb(choice).values())
        return {}, f"Did not keep {grid}: that needs max_size: {size * 1.001:.4g} or more."
    allocation.pin(kept)
    return kept, f"Kept {grid}."


def on_grid(weight: Tensor, layout: Layout) -> Quantized | None:
    """The matrix as the layout holds it, if that loses only what 16-bit floats do."""
    if layout.block or not layout.fits(weight.shape[1]) or not _read(weight[:FIRST], layout):
        return None
    matrix, count = Quantized.empty(weight, layout), rows_at_once(weight) // 8
    for start in range(0, len(weight), count):
        if not (part := _read(weight[start : start + count], layout)):
            return None
        matrix.place(start, part)
    return matrix


def _read(weight: Tensor, layout: Layout) -> Quantized | None:
    groups = weight.float().unflatten(1, (-1, layout.group_for(weight.shape[1])))
    (low, high), peak = limits(layout.bits), farthest(groups)
    # The integer that a group's largest weight may have. A narrower grid lies within a wider one.
    levels = sorted({*range(1, min(-low, 16) + 1), *range(high - 3, 1 - low)}, reverse=True)
    steps = (-peak if layout.signed else peak.abs()) / torch.tensor(levels)[:, None, None]
    values = (groups / steps[..., None]).nan_to_num().round()  # [levels, rows, groups, group]
    fitted = (groups * values).sum(-1) / values.square().sum(-1).clamp(min=1)
    tried = storable(torch.stack((steps, fitted), 1).flatten(0, 1), layout)
    steps = tried.float()[..., None]
    miss = (to_integers(groups, steps, layout.bits) * steps - groups).abs()
    near = (miss <= TOLERANCE * groups.abs()).all(-1)
    if not near.any(0).all():
        return None
    best = tried.gather(0, miss.sum(-1).masked_fill(~near, torch.inf).argmin(0, keepdim=True))[0]
    values = to_integers(groups, best.float()[..., None], layout.bits)
    return Quantized(values.flatten(1).to(torch.int8), best, layout.bits)
