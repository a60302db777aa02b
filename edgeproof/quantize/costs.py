"""Foresee the KL that each matrix adds in each of its layouts, once it has been fitted."""

import math

import torch
from torch import Tensor

from edgeproof.graph.evaluate import Evaluator
from edgeproof.quantize.allocation import Allocation, Costs
from edgeproof.quantize.awq import SAMPLE
from edgeproof.quantize.basis import Bases
from edgeproof.quantize.outputs import Coupling
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.sensitivity import Sensitivity
from edgeproof.quantize.sequential import token_shares, unit_weight
from edgeproof.quantize.store import table_name
from edgeproof.quantize.units import Unit

SAMPLED_ROWS = 48
TOKENS_A_COLUMN = 2
"""With fewer, GPTQ would seem to gain more than it does, so columns are related only in blocks."""


def costs_of(
    allocation: Allocation,
    bases: Bases,
    sensitivity: Sensitivity,
    couplings: dict[str, Coupling],
    rows: Tensor,
) -> Costs:
    graph, matrices = allocation.graph, allocation.matrices
    original, values, position = Evaluator(graph, bases.weights.source), {"tokens": rows}, 0
    costs: Costs = {}
    for unit in (*allocation.units, allocation.head):
        original.advance(values, position, position := unit.start)
        first = matrices.get(unit.layers[0].name)
        if not first or len(first.ladder) == 1:
            continue
        x = values[unit.source].flatten(0, 1)
        x = x if unit is allocation.head else x * token_shares(x)
        moments = _hessian(x, unit) if "gptq" in bases.methods else x.square().mean(0)
        weight = unit_weight(unit, bases.weights)
        basis, factor = bases.choose(unit, weight, moments, x[:SAMPLE], first.ladder[0])
        columns = factor.importance if factor else basis.energy(moments)
        for layer in unit.layers:
            by_row = sensitivity.rows[layer.name].expand(layer.shape)
            # Rows spaced evenly by their cost stand for them all.
            marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * by_row.sum()
            chosen = torch.searchsorted(by_row.cumsum(0), marks).clamp(max=len(by_row) - 1)
            sample = basis.weights(bases.weights.source(layer.weight)[chosen].float())
            total = by_row.sum() * (couplings[layer.name].share if layer.name in couplings else 1)
            costs[layer.name] = {}
            for layout in first.ladder:
                fitted = round_to(sample, layout, columns if bases.methods else None)
                miss = (fitted.dequantize() - sample).square().mean(0)
                costs[layer.name][layout] = float(total * (miss @ columns))
    if len(sensitivity.table) > 1:
        table = costs.setdefault(table_name(graph, graph.embedding), {})
        table |= {layout: table.get(layout, 0) + cost for layout, cost in sensitivity.table.items()}
    return costs


def _hessian(x: Tensor, unit: Unit) -> Tensor:
    parts = x.chunk(math.ceil(TOKENS_A_COLUMN * unit.width / len(x)), 1)
    hessian: Tensor = torch.block_diag(*(part.T @ part / len(x) for part in parts))
    return hessian
