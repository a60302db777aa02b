"""GPTQ: round one input column at a time, and move its error into the columns still to come.

Frantar et al., arXiv 2210.17323, in the form of Chee et al., arXiv 2307.13304, which needs no
inverse of the Hessian.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, concatenate, round_to, rows_at_once
from edgeproof.quantize.scales import choose_scales, nearest_

DAMPING = 0.3
"""High, since calibration has only a few tokens for each column. Held-out error was least here."""
BLOCK = 64
"""So many columns take the errors of all the earlier ones in one product."""


@dataclass(frozen=True)
class Factor:
    """The damped Hessian as LᵀDL, with its columns in the order of rounding."""

    order: Tensor
    """[width]: the columns, from the most energy to the least."""
    feedback: Tensor
    """L, [width, width]: the share of each earlier column's error that a column makes up for."""
    costs: Tensor
    """D, [width]: what a column's rounding error costs once later ones have made up for it."""

    @classmethod
    def of(cls, hessian: Tensor, damping: float = DAMPING) -> "Factor":
        energy = hessian.diagonal()
        order = energy.argsort(descending=True, stable=True)
        # Damping each column by its own energy makes the factor indifferent to AWQ's scales.
        spread = (energy + damping / 3 * energy.median() + 1e-12).sqrt()[order]
        # Cholesky's method gives the factors in the other order, so it gets the columns reversed.
        reversed_order = order.flip(0)
        reversed_spread = spread.flip(0)
        # One name serves for each step, since a large model's squares are 400 MB each.
        square = hessian[reversed_order].gather(1, reversed_order.expand_as(hessian))
        square.div_(reversed_spread).div_(reversed_spread[:, None])
        square.diagonal().fill_(1 + damping)
        square = torch.linalg.cholesky(square.T).T.flip(0, 1).mul_(spread)
        roots = square.diagonal().clone()
        return cls(order, square.div_(roots[:, None]), roots.square())

    def scaled(self, scale: Tensor) -> "Factor":
        """The factor for inputs divided by `scale`, [width]."""
        scale = scale[self.order]
        feedback = (self.feedback / scale).mul_(scale[:, None])
        return Factor(self.order, feedback, self.costs / scale.square())

    @property
    def importance(self) -> Tensor:
        """The costs in the columns' own order, [width]."""
        return self.costs[self.order.argsort()]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse Hessian, [rows, width]."""
        divide = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        solved = divide(self.feedback, rows[:, self.order], upper=False)
        solved = divide(self.feedback.T, solved.div_(self.costs), upper=True)
        inverse: Tensor = solved[:, self.order.argsort()]
        return inverse


@dataclass(frozen=True)
class ExpertFactors:
    """A factor for each expert of a matrix that has their columns side by side."""

    factors: tuple[Factor, ...]

    @classmethod
    def of(cls, hessians: Tensor) -> "ExpertFactors":
        return cls(tuple(Factor.of(hessian) for hessian in hessians))

    @property
    def importance(self) -> Tensor:
        return torch.cat([factor.importance for factor in self.factors])


def expert_hessians(x: Tensor, experts: int) -> Tensor:
    """The sum over the tokens that reach each: [tokens, width] -> [experts, columns, columns]."""
    hessians = []
    for inputs in x.chunk(experts, 1):
        routed = inputs[inputs.any(1)]
        hessians.append(routed.T @ routed)
    return torch.stack(hessians)


def damp(hessian: Tensor) -> Tensor:
    """The Hessian, damped in place as by `Factor.of`.

    It must come before a rotation, after which a few outliers would damp every column.
    """
    energy = hessian.diagonal()
    energy.add_(DAMPING / 3 * energy.median()).mul_(1 + DAMPING)
    return hessian


def gptq(weight: Tensor, factor: Factor | ExpertFactors, layout: Layout, search: bool) -> Quantized:
    """`weight`, [rows, width], in the layout. With `search`, its scales are searched for too."""
    if isinstance(factor, ExpertFactors):
        return _round_experts(weight, factor, layout, search)
    parts = weight.split(2 * ROWS if weight.is_cpu else 16 * ROWS)
    return concatenate(_round_rows(rows.float(), factor, layout, search) for rows in parts)


def _round_experts(
    weight: Tensor, experts: ExpertFactors, layout: Layout, search: bool
) -> Quantized:
    if not layout.groups:  # A row's one scale spans all experts, so none can be rounded alone.
        return round_to(weight, layout)
    pairs = zip(weight.chunk(len(experts.factors), 1), experts.factors, strict=True)
    return concatenate((gptq(part, factor, layout, search) for part, factor in pairs), dim=1)


def _round_rows(weight: Tensor, factor: Factor, layout: Layout, search: bool) -> Quantized:
    width = weight.shape[1]
    group = layout.group_for(width)
    importance = factor.importance.view(-1, group) if search else None
    parts = weight.unflatten(1, (-1, group)).split(rows_at_once(weight))
    chosen = [choose_scales(part, layout, importance) for part in parts]
    scales = torch.cat([scales for scales, _ in chosen])
    shifts = [offsets for _, offsets in chosen if offsets is not None]
    offsets = torch.cat(shifts) if shifts else None
    if offsets is not None:
        weight = (weight.unflatten(1, (-1, group)) - offsets[..., None]).flatten(1)
    steps = scales.float().T.contiguous().unbind()  # [rows], for each group
    group_of = (factor.order // group).tolist()
    columns = weight.T[factor.order].contiguous()  # [width, rows]; each becomes its own error.
    values = torch.empty_like(columns)
    for start in range(0, width, BLOCK):
        block = slice(start, start + BLOCK)
        errors = columns[block]
        targets = torch.addmm(errors, factor.feedback[block, :start], columns[:start])
        within = factor.feedback[block, block]
        by_column = zip(errors, targets, values[block], group_of[block], strict=True)
        for done, (error, target, value, group) in enumerate(by_column):
            target.addmv_(errors[:done].T, within[done, :done])
            rounded = nearest_(torch.div(target, steps[group], out=value), layout)
            error.addcmul_(rounded, steps[group], value=-1)
    integers = values.to(torch.int8)[factor.order.argsort()].T.contiguous()
    return Quantized(integers, scales, layout, offsets)
