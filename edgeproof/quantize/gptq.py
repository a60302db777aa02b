"""GPTQ: round one input column at a time, and move its error into the columns still to come.

Frantar et al., arXiv 2210.17323.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, concatenate, round_to, rows_at_once
from edgeproof.quantize.scales import choose_scales, nearest_

DAMPING = 0.3
"""High, since calibration has only a few tokens for each column. Held-out error was least here."""
BLOCK = 64
"""So many columns are rounded before their errors reach all the later ones, in one product."""


@dataclass(frozen=True)
class Factor:
    """The damped Hessian's inverse as UᵀU, with its columns in the order of rounding."""

    order: Tensor
    """[width]: the columns, from the most energy to the least."""
    upper: Tensor
    """[width, width]."""

    @classmethod
    def of(cls, hessian: Tensor, damping: float = DAMPING) -> "Factor":
        energy = hessian.diagonal()
        order = energy.argsort(descending=True, stable=True)
        # Damping each column by its own energy makes the factor indifferent to AWQ's scales.
        spread = (energy + damping / 3 * energy.median() + 1e-12).sqrt()[order]
        # Reversed, one Cholesky factor and one inversion give U without forming the inverse.
        reversed_order = order.flip(0)
        reversed_spread = spread.flip(0)
        # One name serves for each step, since a large model's squares are 400 MB each.
        square = hessian[reversed_order[:, None], reversed_order]
        square.div_(reversed_spread).div_(reversed_spread[:, None])
        square.diagonal().fill_(1 + damping)
        square = torch.linalg.cholesky(square)
        identity = torch.eye(len(order)).T  # By columns, as LAPACK needs it to work in place.
        square = torch.linalg.solve_triangular(square, identity, upper=False, out=identity)
        return cls(order, square.flip(0, 1).div_(spread))

    def scaled(self, scale: Tensor) -> "Factor":
        """The factor for inputs divided by `scale`, [width]."""
        return Factor(self.order, self.upper * scale[self.order])

    @property
    def importance(self) -> Tensor:
        """What each column's rounding error costs once later ones have made up for it, [width]."""
        return self.upper.diagonal().pow(-2)[self.order.argsort()]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse Hessian, [rows, width]."""
        solved = linear(linear(rows[:, self.order], self.upper), self.upper.T)
        return solved[:, self.order.argsort()]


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
    steps = scales.float().T.contiguous()  # [groups, rows]
    group_of = (factor.order // group).tolist()
    feedback = factor.upper / factor.upper.diagonal()[:, None]
    columns = weight.T[factor.order].contiguous()  # [width, rows]; each becomes its own error.
    values = torch.empty_like(columns)
    for start in range(0, width, BLOCK):
        stop = min(start + BLOCK, width)
        for index in range(start, stop):
            column = columns[index]
            step = steps[group_of[index]]
            column.addmv_(columns[start:index].T, feedback[start:index, index], alpha=-1)
            rounded = nearest_(torch.div(column, step, out=values[index]), layout)
            column.addcmul_(rounded, step, value=-1)
        columns[stop:].addmm_(feedback[start:stop, stop:].T, columns[start:stop], alpha=-1)
    integers = values.to(torch.int8)[factor.order.argsort()].T.contiguous()
    return Quantized(integers, scales, layout, offsets)
