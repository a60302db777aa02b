"""Estimate the KL that each matrix will add in each of its layouts, once it has been fitted."""

import math
from collections.abc import Mapping
from contextlib import closing
from statistics import fmean

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import add_gram_, linear, mirror_
from edgeproof.process.count import counted
from edgeproof.quantize.allocation import Costs
from edgeproof.quantize.awq import SAMPLE
from edgeproof.quantize.basis import BasisSearch
from edgeproof.quantize.coupling import Coupling
from edgeproof.quantize.fitting import joined_weight
from edgeproof.quantize.gptq import expert_hessians
from edgeproof.quantize.inventory import Matrix, Part, Unit
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.network import Kernels
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.sensitivity import Sensitivity
from edgeproof.quantize.simulate import runtime_inputs
from edgeproof.quantize.size import SizeModel
from edgeproof.quantize.streams import token_weights

SAMPLED_ROWS = 48
TOKENS_PER_COLUMN = 2
"""With fewer, GPTQ would seem to gain more than it does, so columns are related only in blocks."""
TABLE_SHARE = 1 / 3
"""A table that cannot be measured is taken to cost this share of all the blocks."""


def estimate_costs(
    sizes: SizeModel,
    bases: BasisSearch,
    sensitivity: Sensitivity,
    couplings: Mapping[str, Coupling],
    rows: Tensor,
) -> Costs:
    """The costs of every matrix that has more than one layout."""
    network = bases.network
    costs: Costs = {}
    with closing(network.start(rows, Kernels(network.weights))) as original:
        for unit in counted((*sizes.units, *network.inventory.head_units)):
            layouts = sizes.layouts.get(unit.first.name, ())
            if len(layouts) > 1 and unit.first.observed:
                x = original.input_of(unit).flatten(0, -2)
                costs |= _unit_costs(unit, x, layouts, bases, sensitivity, couplings)
    for layout, cost in sensitivity.embedding_costs.items():
        table = costs.setdefault(network.inventory.embedding.name, {})
        table[layout] = table.get(layout, 0) + cost  # A tied table costs as a head too.
    return costs | _unobserved_costs(sizes, costs)


def _unit_costs(
    unit: Unit,
    x: Tensor,
    layouts: tuple[Layout, ...],
    bases: BasisSearch,
    sensitivity: Sensitivity,
    couplings: Mapping[str, Coupling],
) -> Costs:
    """From the unit's inputs, [tokens, width], and a sample of each matrix's rows."""
    weights = bases.network.weights
    scheme = bases.network.scheme
    if not unit.first.is_head:
        x = x * token_weights(x)
    moments = _hessian(x, unit) if "gptq" in bases.methods else x.square().mean(0)
    weight = joined_weight(unit, weights)
    basis, factor = bases.choose(unit, weight, moments, x[:SAMPLE], layouts[0])
    importance = factor.importance if factor else basis.energy(moments)  # [width]
    inputs = basis.inputs(x[:SAMPLE])

    costs: Costs = {}
    for matrix in unit.matrices:
        row_costs = sensitivity.row_costs[matrix.name].expand(matrix.rows)
        sample = basis.weights(weights.source(matrix.weight)[_typical_rows(row_costs)].float())
        coupling = couplings.get(matrix.name)
        share = coupling.cost_share if coupling else 1
        costs[matrix.name] = {}
        for layout in layouts:
            rounded = round_to(sample, layout, importance if bases.methods else None)
            error = (rounded.dequantize() - sample).square().mean(0)  # [width]
            output_error = share * (error @ importance)
            if scheme.activation_group:
                output_error += _error_from_inputs(inputs, sample, matrix, scheme, layout)
            costs[matrix.name][layout] = float(row_costs.sum() * output_error)
    return costs


def _error_from_inputs(
    x: Tensor, rows: Tensor, matrix: Matrix, scheme: Scheme, layout: Layout
) -> Tensor:
    """The squared error that rounding the inputs leaves in an output of these rows."""
    error = linear(runtime_inputs(x, scheme, layout) - x, rows)  # [tokens, rows]
    if matrix.is_head:  # What all logits share changes no probability.
        error -= error.mean(-1, keepdim=True)
    return error.square().mean()


def _typical_rows(row_costs: Tensor) -> Tensor:
    """The indices of rows spaced evenly by their cost, [SAMPLED_ROWS]."""
    marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * row_costs.sum()
    return torch.searchsorted(row_costs.cumsum(0), marks).clamp(max=len(row_costs) - 1)


def _hessian(x: Tensor, unit: Unit) -> Tensor:
    if unit.first.experts > 1:
        return expert_hessians(x, unit.first.experts) / len(x)
    parts = x.chunk(math.ceil(TOKENS_PER_COLUMN * unit.width / len(x)), 1)
    blocks = [torch.zeros(part.shape[1], part.shape[1]) for part in parts]
    for block, part in zip(blocks, parts, strict=True):
        add_gram_(block, part.T.contiguous())
    return mirror_(torch.block_diag(*blocks).div_(len(x)))


def _unobserved_costs(sizes: SizeModel, measured: Costs) -> Costs:
    """Each counts as the mean of the measured blocks. A further bit leaves a quarter of a cost."""
    at_zero_bits = [
        cost * 4**layout.bits
        for name, by_layout in measured.items()
        if sizes.matrices[name].part == Part.BLOCKS
        for layout, cost in by_layout.items()
        if layout == sizes.layouts[name][0]  # In wider ones, the inputs' error may be the most.
    ]
    typical = fmean(at_zero_bits or [1.0])
    costs: Costs = {}
    for name, matrix in sizes.matrices.items():
        is_only_read = matrix.part == Part.OTHER_TABLES and len(sizes.layouts[name]) > 1
        if is_only_read or not matrix.observed:
            count = 1 if matrix.part == Part.BLOCKS else TABLE_SHARE * len(sizes.matrices)
            costs[name] = {each: count * typical / 4**each.bits for each in sizes.layouts[name]}
    return costs
