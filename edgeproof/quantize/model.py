"""Quantise a whole model within a recipe's limits: measure, allocate, fit, and check."""

from dataclasses import replace

import torch
from torch import Tensor

from edgeproof.config.recipe import Recipe
from edgeproof.process.count import between
from edgeproof.quantize.allocation import Costs, allocate
from edgeproof.quantize.basis import BasisSearch
from edgeproof.quantize.calibration import CalibrationRows
from edgeproof.quantize.costs import estimate_costs
from edgeproof.quantize.coupling import Coupling
from edgeproof.quantize.fitting import ROUNDING
from edgeproof.quantize.goal import Goal, check_kl
from edgeproof.quantize.grid import keep_grids
from edgeproof.quantize.inventory import Part
from edgeproof.quantize.network import Network
from edgeproof.quantize.overflow import refuse_overflow
from edgeproof.quantize.pace import allocate_at_pace
from edgeproof.quantize.sensitivity import measure_sensitivity
from edgeproof.quantize.sequential import Sequential
from edgeproof.quantize.simulate import measure_distance
from edgeproof.quantize.size import Choice, SizeModel
from edgeproof.records.manifest import Layer, Quantization

SENSITIVITY_ROWS = 16
MEASURING_SHARE = 0.25
"""Of the time, for the progress bar."""
OVERSHOOT = 0.85
"""Each round of the search fits every layer again, so it widens a little more than it needs."""


@torch.no_grad()
def quantize_model(
    network: Network,
    recipe: Recipe,
    tokens: Tensor | None,
    goal: Goal | None = None,
) -> Quantization:
    """Fill `network.weights` with integers, and return the record of what was chosen.

    `tokens` are the calibration rows, [rows, length]. Without them, all is plainly rounded.
    """
    network.weights.clear()
    rows = None if tokens is None else CalibrationRows.split(tokens)
    if network.scheme.half_activations and tokens is not None:
        refuse_overflow(network, tokens)
    sizes = SizeModel(network.inventory, network.scheme)
    sizes.check(recipe)
    sizes.keep_8_bits(recipe)
    kept, note = keep_grids(sizes, network.weights, sizes.first_limit(recipe))
    bases = BasisSearch(network, recipe.methods, kept)

    costs: Costs = {}
    couplings: dict[str, Coupling] = {}
    if rows and (recipe.bits == 4 or sizes.has_choices):
        with between(0, MEASURING_SHARE):
            sample = rows.training[:SENSITIVITY_ROWS]
            costs, couplings = measure_costs(sizes, bases, sample, recipe.seed)
    sequential = Sequential(sizes, bases, couplings, rows)
    with between(MEASURING_SHARE if costs else 0, 1):
        choice, methods, kl = _search(sequential, costs, recipe, goal or Goal.of(recipe))
    network.weights.put_head_columns(network.scheme.head_columns)
    if kl is not None:
        check_kl(recipe, kl, sizes.download_mb(choice))

    source = recipe.calibration.name if recipe.calibration else "the model's own samples"
    if recipe.calibration and recipe.own_samples:
        source += " and the model's own samples"
    return Quantization(
        bits_per_weight=sizes.bits_per_weight(choice),
        layers=_layers(sizes, choice, methods),
        sizes_mb=sizes.sizes_mb(choice),
        calibration=None if tokens is None else f"{tokens.numel()} tokens of {source}",
        held_out_kl=kl,
        half_head=network.scheme.half_head,
        note=" ".join(filter(None, (note, *sizes.notes(recipe, choice)))) or None,
    )


def measure_costs(
    sizes: SizeModel, bases: BasisSearch, rows: Tensor, seed: int
) -> tuple[Costs, dict[str, Coupling]]:
    """What one backward pass tells: the allocation's costs, and GPTQ's couplings of rows."""
    all_kept = all(unit.first.name in bases.kept for unit in sizes.units)
    uses_gptq = "gptq" in bases.methods
    if not sizes.has_choices and (all_kept or not uses_gptq):
        return {}, {}
    embedding = sizes.inventory.embedding
    layouts = sizes.layouts.get(embedding.name, ())
    to_measure = layouts if len(layouts) > 1 and embedding.observed else ()
    with between(0, 0.5):
        sensitivity = measure_sensitivity(bases.network, rows, seed, to_measure)
    couplings = sensitivity.couplings() if uses_gptq else {}
    with between(0.5, 1):
        return estimate_costs(sizes, bases, sensitivity, couplings, rows), couplings


def _search(
    sequential: Sequential, costs: Costs, recipe: Recipe, goal: Goal
) -> tuple[Choice, dict[str, str], float | None]:
    """Fit ever wider choices, until one meets the goal or the recipe allows no wider one.

    Returns the last, which is stored, with each matrix's method and the held-out KL.
    """
    sizes = sequential.sizes
    network = sequential.bases.network
    choice = sizes.narrowest
    if not recipe.max_kl:  # That asks for the fewest bits. Otherwise, take all that fit.
        choice = allocate_at_pace(sizes, costs, choice, sizes.first_limit(recipe))
    if recipe.min_size:
        hard = sizes.hard_limit(recipe)
        filled = replace(hard, mb=min(hard.mb, recipe.min_size))
        choice = allocate_at_pace(sizes, costs, choice, filled)
    while True:
        methods = sequential.quantize(choice)
        if not sequential.rows:
            return choice, methods, None
        distance = measure_distance(network, network.weights, sequential.rows.held_out)
        share = goal.allowed_share(distance)
        wider = allocate(sizes, costs, choice, sizes.hard_limit(recipe), OVERSHOOT * share)
        if share >= 1 or wider == choice:
            return choice, methods, distance.kl
        choice = wider


def _layers(sizes: SizeModel, choice: Choice, methods: dict[str, str]) -> tuple[Layer, ...]:
    """The record of each matrix, but for tables that are plainly rounded to 8 bits."""
    layers = []
    for name, layout in choice.items():
        matrix = sizes.matrices[name]
        if matrix.part != Part.BLOCKS and layout.bits == 8 and methods[name] == ROUNDING:
            continue
        group = layout.group_for(matrix.width)
        layers.append(Layer(name=name, bits=layout.bits, group_size=group, method=methods[name]))
    return tuple(layers)
