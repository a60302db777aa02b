"""Round against the whole model's KL: move each row's error into rows that can make up for it.

After Tseng et al., arXiv 2505.22988. It pays where a layer's outputs act together, as those of one
attention head do, so only neighbouring rows are related.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.quantize.rounding import Quantized, concatenate

DAMPING = 0.5
TURNS = 4
"""A block's rows are rounded in this many parts, each making up for the errors of those before."""
MAX_COST_SHARE = 0.85
"""A smaller gain than this is mostly the sample's noise."""


@dataclass(frozen=True)
class Coupling:
    order: Tensor
    """[blocks, size]: each block's rows, the most costly first."""
    hessians: Tensor
    """[blocks, size, size], in that order."""
    cost_share: float
    """What is left of the cost of rounding each row alone."""

    @classmethod
    def of(cls, blocks: Tensor) -> "Coupling | None":
        """From the diagonal blocks of the KL's Hessian in a layer's outputs, if it would pay."""
        count, size, _ = blocks.shape
        if size < 2 * TURNS:
            return None
        energy, order = blocks.diagonal(0, 1, 2).sort(descending=True, stable=True)
        hessians = blocks[torch.arange(count)[:, None, None], order[..., None], order[:, None]]
        hessians = hessians / (energy.mean() + 1e-30)
        hessians.diagonal(0, 1, 2).add_(0.01).mul_(1 + DAMPING)
        coupled_cost = torch.linalg.cholesky(hessians.flip(1, 2)).diagonal(0, 1, 2).square().sum()
        separate_cost = hessians.diagonal(0, 1, 2).sum()
        # What damping added cannot be made up for, and is no part of the cost.
        share = float(coupled_cost / separate_cost) * (1 + DAMPING) - DAMPING
        rows = order + size * torch.arange(count)[:, None]
        return cls(rows, hessians, share) if share < MAX_COST_SHARE else None

    def round(self, weight: Tensor, round_rows: Callable[[Tensor], Quantized]) -> Quantized:
        """`weight`, [rows, width], rounded a part at a time by `round_rows`."""
        blocks = weight.float()[self.order]  # [blocks, size, width]
        per_turn = self.order.shape[1] // TURNS
        errors = blocks[:, :0]
        parts = []
        for done in range(0, TURNS * per_turn, per_turn):
            rows = blocks[:, done : done + per_turn]
            corrected = rows
            if done:
                remaining = self.hessians[:, done:]
                feedback = torch.linalg.solve(remaining[..., done:], remaining[..., :done])
                corrected = rows - feedback[:, :per_turn] @ errors
            part = round_rows(corrected.flatten(0, 1))
            errors = torch.cat((errors, part.dequantize().view_as(rows) - rows), 1)
            parts.append(part)
        rounding_order = torch.cat([rows.flatten() for rows in self.order.split(per_turn, 1)])
        return concatenate(parts).rows(rounding_order.argsort())
