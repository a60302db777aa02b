"""Quantise a whole model within a recipe's budget."""

import math

import torch
from torch import Tensor

from edgeproof.config.gates import BUDGETS
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.graph.nodes import Graph
from edgeproof.process.count import OnCount
from edgeproof.quantize.allocation import Allocation, Ceiling
from edgeproof.quantize.basis import Bases
from edgeproof.quantize.grid import keep_grids
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.passes import Passes
from edgeproof.quantize.simulate import simulate
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import Layer, Quantization

MARGIN = 0.7
"""The search aims this far below a limit, since the gates use other text than calibration does."""
OVERSHOOT = 0.85
"""Each round of the search fits every layer again, so it widens a little more than it needs."""


@torch.no_grad()
def quantize_model(
    graph: Graph,
    weights: Weights,
    scheme: Scheme,
    recipe: Recipe,
    rows: Tensor | None,
    count: OnCount = lambda done, total: None,
) -> Quantization:
    """Fill `weights` with integers. Without calibration rows, every layer is plainly rounded."""
    weights.clear()
    allocation = Allocation(graph, scheme)
    ceiling = allocation.ceiling(recipe)
    allowed = allocation.usual() if ceiling == Ceiling() and recipe.bits == 4 else ceiling
    kept, note = keep_grids(allocation, weights, allowed)
    passes = Passes(allocation, Bases(graph, weights, scheme, recipe.methods, kept), rows, count)
    costs = passes.measure(recipe.seed) if recipe.bits == 4 else {}
    # With max_kl the search starts with the fewest bits, and otherwise with all that fit.
    choice = allocation.smallest
    choice = choice if recipe.max_kl else allocation.climb(costs, choice, allowed)
    kl = tuning = None
    while True:
        methods = passes.fit(choice)
        if not passes.rows:
            break
        kl, share = _held_out(allocation, weights, recipe, passes.rows[1])
        more = allocation.climb(costs, choice, ceiling, OVERSHOOT * share)
        if share >= 1 or more == choice:
            break
        choice = more
    if kl is not None and "tune" in recipe.methods and (tuning := passes.tune(choice, kl, recipe)):
        kl = min(kl, tuning.kl_after or math.inf)

    sizes = allocation.sizes_mb(choice)
    if recipe.max_kl and kl is not None and not kl <= recipe.max_kl:
        raise InputError(
            f"max_kl: {recipe.max_kl:g} cannot be met. This recipe's lowest KL is {kl:.2g}, "
            f"at {sum(sizes.values()):.4g} MB. Allow about {kl / MARGIN:.2g}, or use more bits."
        )
    source = recipe.calibration.name if recipe.calibration else "the model's own samples"
    return Quantization(
        bits_per_weight=allocation.block_bits(choice) / allocation.weights,
        layers=tuple(
            Layer(
                name=name,
                bits=choice[name].bits,
                group_size=choice[name].group_for(allocation.matrices[name].width),
                method=method,
            )
            for name, method in methods.items()
            if name not in allocation.tables or (choice[name].bits, method) != (8, "rounding")
        ),
        sizes_mb=sizes,
        calibration=None if rows is None else f"{rows.numel()} tokens of {source}",
        held_out_kl=kl,
        tuning=tuning,
        note=note,
    )


def _held_out(
    allocation: Allocation, weights: Weights, recipe: Recipe, held: Tensor
) -> tuple[float, float]:
    """The KL, and the share of it that would be safely within the limits on KL and top-1."""
    found = simulate(allocation.graph, weights, allocation.scheme, held)
    kl, top1, gates = found["kl"], found["top1"], BUDGETS[recipe.budget]
    aim, allowed_misses = MARGIN * (recipe.max_kl or gates.max_kl or 0), 1 - (gates.min_top1 or 0)
    # Top-1 misses, taken two standard errors high, grow about as the square root of KL.
    misses = 1 - top1 + 2 * math.sqrt(top1 * (1 - top1) / held.numel())
    return kl, min(aim / max(kl, 1e-12), (allowed_misses / max(misses, 1e-12)) ** 2)
