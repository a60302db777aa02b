"""GPTQ: round one input column at a time, and move its error into the columns still to come.

Frantar et al., arXiv 2210.17323.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, choose_scales, limits, rows_at_once, stack

DAMPING = 0.3
"""High, since calibration has only a few tokens for each column. Held-out error was least here."""
BLOCK = 64


@dataclass(frozen=True)
class Factor:
    """The damped Hessian's inverse as UᵀU, with its columns in the order of rounding."""

    order: Tensor
    upper: Tensor

    @classmethod
    def of(cls, hessian: Tensor, damping: float = DAMPING) -> "Factor":
        energy = hessian.diagonal()
        order = energy.argsort(descending=True, stable=True)
        # Damping each column by its own energy makes the factor indifferent to AWQ's scales.
        spread = (energy + damping / 3 * energy.median() + 1e-12).sqrt()[order]
        # Reversed, one Cholesky factor and one inversion give U without forming the inverse.
        back, reverse = order.flip(0), spread.flip(0)
        # One name serves for each step, since a large model's squares are 400 MB each.
        square = hessian[back[:, None], back].div_(reverse).div_(reverse[:, None])
        square.diagonal().fill_(1 + damping)
        square = torch.linalg.cholesky(square)
        identity = torch.eye(len(order)).T  # By columns, as LAPACK needs it to work in place.
        square = torch.linalg.solve_triangular(square, identity, upper=False, out=identity)
        return cls(order, square.flip(0, 1).div_(spread))

    def scaled(self, scale: Tensor) -> "Factor":
        """The factor for inputs divided by `scale`."""
        return Factor(self.order, self.upper * scale[self.order])

    @property
    def importance(self) -> Tensor:
        """What each column's rounding error costs, once later columns have made up for it."""
        return self.upper.diagonal().pow(-2)[self.order.argsort()]

    def solve(self, rows: Tensor) -> Tensor:
        """`rows` times the inverse Hessian."""
        return (rows[:, self.order] @ self.upper.T @ self.upper)[:, self.order.argsort()]


def damp(hessian: Tensor) -> Tensor:
    """In place, as `Factor.of` would. A rotation must follow this, or outliers would damp all."""
    energy = hessian.diagonal()
    energy.add_(DAMPING / 3 * energy.median()).mul_(1 + DAMPING)
    return hessian


def gptq(weight: Tensor, factor: Factor, layout: Layout, search: bool) -> Quantized:
    return stack(
        _round_rows(rows.float(), factor, layout, search)
        for rows in weight.split(2 * ROWS if weight.is_cpu else 16 * ROWS)
    )


def _round_rows(weight: Tensor, factor: Factor, layout: Layout, search: bool) -> Quantized:
    width, group = weight.shape[1], layout.group_for(weight.shape[1])
    importance = factor.importance.view(-1, group) if search else None
    parts = weight.unflatten(1, (-1, group)).split(rows_at_once(weight))
    scales = torch.cat([choose_scales(part, layout, importance) for part in parts])
    steps = scales.float().T.contiguous()  # [groups, rows]
    groups = (factor.order // group).tolist()
    feedback = factor.upper / factor.upper.diagonal()[:, None]
    columns = weight.T[factor.order].contiguous()  # [width, rows]; each becomes its own error.
    values = torch.empty_like(columns)
    low, high = limits(layout.bits)
    for start in range(0, width, BLOCK):
        stop = min(start + BLOCK, width)
        for index in range(start, stop):
            column, step = columns[index], steps[groups[index]]
            column.addmv_(columns[start:index].T, feedback[start:index, index], alpha=-1)
            rounded = torch.div(column, step, out=values[index]).round_().clamp_(low, high)
            column.addcmul_(rounded, step, value=-1)
        columns[stop:].addmm_(feedback[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return Quantized(
        values.to(torch.int8)[factor.order.argsort()].T.contiguous(), scales, layout.bits
    )
