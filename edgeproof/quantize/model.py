"""Quantise a whole model within a recipe's budget."""

import math

import torch
from torch import Tensor

from edgeproof.config.recipe import Recipe
from edgeproof.graph.nodes import Graph
from edgeproof.process.count import OnCount
from edgeproof.quantize.allocation import Allocation, Ceiling
from edgeproof.quantize.basis import Bases
from edgeproof.quantize.calibration import spread_positions
from edgeproof.quantize.grid import keep_grids
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.limits import allowed_share, check_kl
from edgeproof.quantize.overflow import refuse_overflow
from edgeproof.quantize.passes import Passes
from edgeproof.quantize.simulate import simulate
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import Layer, Quantization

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
    if scheme.half_activations and rows is not None:
        refuse_overflow(graph, weights, rows)
    graph = spread_positions(graph)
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
        found = simulate(graph, weights, scheme, held := passes.rows[1])
        kl, share = found["kl"], allowed_share(recipe, found["kl"], found["top1"], held.numel())
        more = allocation.climb(costs, choice, ceiling, OVERSHOOT * share)
        if share >= 1 or more == choice:
            break
        choice = more
    if kl is not None and "tune" in recipe.methods and (tuning := passes.tune(choice, kl, recipe)):
        kl = min(kl, tuning.kl_after or math.inf)

    sizes = allocation.sizes_mb(choice)
    check_kl(recipe, kl, sizes)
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
