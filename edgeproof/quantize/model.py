"""Quantise a whole model within a recipe's budget."""

import math

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.config.gates import BUDGETS
from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.errors import InputError
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.allocation import Allocation, remainder_layout
from edgeproof.quantize.calibration import split
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.rounding import round_to, stack
from edgeproof.quantize.sensitivity import sensitivities
from edgeproof.quantize.sequential import Sequential
from edgeproof.quantize.simulate import simulate
from edgeproof.quantize.store import EMBEDDING, REMAINDER, Weights
from edgeproof.quantize.units import Unit
from edgeproof.records.manifest import Layer, Quantization

MARGIN = 0.7
"""The search aims this far below a limit, since the gates use other text than calibration does."""
OVERSHOOT = 0.85
"""Each round of the search fits every layer again, so it promotes a little more than it needs."""
SENSITIVITY_ROWS = 12


@torch.no_grad()
def quantize_model(
    graph: Graph, weights: Weights, scheme: Scheme, recipe: Recipe, rows: Tensor | None
) -> Quantization:
    """Fill `weights` with integers. Without calibration rows, every layer is plainly rounded."""
    allocation = Allocation(graph, scheme)
    ceiling = allocation.ceiling(recipe)
    costs = _costs(allocation, weights, recipe, rows)
    # With max_kl the search starts with no 8-bit units, and otherwise with all that fit.
    allowed = ceiling if ceiling < math.inf else DEFAULT_BITS_PER_WEIGHT * allocation.weights
    promoted = set() if recipe.max_kl else allocation.within(costs, allowed)
    kl = None
    while True:
        layers = _quantize_once(allocation, weights, recipe, promoted, rows)
        if rows is None:
            break
        kl, share = _held_out(allocation, weights, recipe, split(rows)[1])
        more = allocation.reducing(costs, promoted, OVERSHOOT * share)
        if allocation.block_bits(more) > ceiling:
            more = promoted | allocation.within(costs, ceiling)
        if share >= 1 or more == promoted or allocation.block_bits(more) > ceiling:
            break
        promoted = more

    sizes = allocation.sizes_mb(promoted)
    if recipe.max_kl and kl is not None and not kl <= recipe.max_kl:
        raise InputError(
            f"max_kl: {recipe.max_kl:g} cannot be met. This recipe's lowest KL is {kl:.2g}, "
            f"at {sum(sizes.values()):.4g} MB. Allow about {kl / MARGIN:.2g}, or use more bits."
        )
    source = recipe.calibration.name if recipe.calibration else "the model's own samples"
    return Quantization(
        bits_per_weight=allocation.block_bits(promoted) / allocation.weights,
        layers=tuple(layers),
        sizes_mb=sizes,
        calibration=None if rows is None else f"{rows.numel()} tokens of {source}",
        held_out_kl=kl,
    )


def _costs(
    allocation: Allocation, weights: Weights, recipe: Recipe, rows: Tensor | None
) -> dict[Unit, float]:
    """The KL that each unit adds at 4 bits. Empty if none can take 8 instead."""
    if rows is None or recipe.bits != 4 or not allocation.scheme.high:
        return {}
    sample = split(rows)[0][:SENSITIVITY_ROWS]
    found = sensitivities(allocation.graph, weights, allocation.scheme.low, sample, recipe.seed)
    return {unit: sum(found[layer.name] for layer in unit.layers) for unit in allocation.units}


def _held_out(
    allocation: Allocation, weights: Weights, recipe: Recipe, held: Tensor
) -> tuple[float, float]:
    """The KL, and the share of it that would be safely within the limits on KL and top-1."""
    found, gates = (
        simulate(allocation.graph, weights, allocation.scheme, held),
        BUDGETS[recipe.budget],
    )
    kl, top1 = found["kl"], found["top1"]
    aim, allowed_misses = MARGIN * (recipe.max_kl or gates.max_kl or 0), 1 - (gates.min_top1 or 0)
    # Top-1 misses, taken two standard errors high, grow about as the square root of KL.
    misses = 1 - top1 + 2 * math.sqrt(top1 * (1 - top1) / held.numel())
    return kl, min(aim / max(kl, 1e-12), (allowed_misses / max(misses, 1e-12)) ** 2)


def _quantize_once(
    allocation: Allocation,
    weights: Weights,
    recipe: Recipe,
    promoted: set[Unit],
    rows: Tensor | None,
) -> list[Layer]:
    graph, scheme = allocation.graph, allocation.scheme
    weights.clear()
    if scheme.table:
        tables = {} if graph.tied else {EMBEDDING: graph.embedding.weight}
        tables |= {} if scheme.head else {graph.head.name: graph.head.weight}
        for name, weight in tables.items():
            weights.put_matrix(name, round_to(weights.source(weight), scheme.table))
    plan = [(unit, allocation.layout(unit, promoted)) for unit in allocation.units]
    plan += [(allocation.head, scheme.head)] if scheme.head else []

    fitter = None
    if rows is not None and recipe.methods:
        fitter = Sequential(graph, weights, scheme, recipe.methods, *split(rows))
    layers = []
    for unit, layout in plan:
        method = fitter.quantize(unit, layout) if fitter else _round(unit, layout, weights)
        group = layout.group_for(unit.width)
        layers += [
            Layer(name=each.name, bits=layout.bits, group_size=group, method=method)
            for each in unit.layers
        ]
    if scheme.head:
        _store_remainder(graph, weights, remainder_layout(scheme.head))
    return layers


def _round(unit: Unit, layout: Layout, weights: Weights) -> str:
    for layer in unit.layers:
        weights.put_matrix(layer.name, round_to(weights.source(layer.weight), layout))
    return "rounding"


def _store_remainder(graph: Graph, weights: Weights, layout: Layout) -> None:
    table, head = weights.source(graph.head.weight), weights.matrix(graph.head.name)
    assert head
    parts = (slice(at, at + ROWS) for at in range(0, len(table), ROWS))
    weights.put_matrix(
        REMAINDER, stack(round_to(table[p] - head.rows(p).dequantize(), layout) for p in parts)
    )
