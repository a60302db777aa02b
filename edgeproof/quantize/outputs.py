"""Round against the whole model's KL: move each row's error into rows that can make up for it.

After Tseng et al., arXiv 2505.22988. It pays where a layer's outputs act together, as those of one
attention head do, so only neighbouring rows are related.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.quantize.rounding import Quantized, stack

DAMPING = 0.5
TURNS = 4
WORTHWHILE = 0.85
"""A smaller gain than this is mostly the sample's noise."""


@dataclass(frozen=True)
class Coupling:
    order: Tensor
    """[blocks, size]: each block's rows, the most costly first."""
    hessians: Tensor
    """[blocks, size, size], in that order."""
    share: float
    """What is left of the cost of rounding."""

    @classmethod
    def of(cls, blocks: Tensor) -> "Coupling | None":
        """From the diagonal blocks of the KL's Hessian in a layer's outputs."""
        count, size, _ = blocks.shape
        if size < 2 * TURNS:
            return None
        energy, order = blocks.diagonal(0, 1, 2).sort(descending=True, stable=True)
        hessians = blocks[torch.arange(count)[:, None, None], order[..., None], order[:, None]]
        hessians = hessians / (energy.mean() + 1e-30)
        hessians.diagonal(0, 1, 2).add_(0.01).mul_(1 + DAMPING)
        left = torch.linalg.cholesky(hessians.flip(1, 2)).diagonal(0, 1, 2).square().sum()
        # What damping added cannot be made up for, and is no part of the cost.
        share = float(left / hessians.diagonal(0, 1, 2).sum()) * (1 + DAMPING) - DAMPING
        rows = order + size * torch.arange(count)[:, None]
        return cls(rows, hessians, share) if share < WORTHWHILE else None

    def round(self, weight: Tensor, round_rows: Callable[[Tensor], Quantized]) -> Quantized:
        blocks, step = weight.float()[self.order], self.order.shape[1] // TURNS
        errors, parts = blocks[:, :0], []
        for done in range(0, TURNS * step, step):
            rest = self.hessians[:, done:]
            pull = (
                torch.linalg.solve(rest[..., done:], rest[..., :done])[:, :step] if done else None
            )
            rows = blocks[:, done : done + step]
            parts.append(round_rows((rows if pull is None else rows - pull @ errors).flatten(0, 1)))
            errors = torch.cat((errors, parts[-1].dequantize().view_as(rows) - rows), 1)
        rounded = torch.cat([part.flatten() for part in self.order.split(step, 1)])
        return stack(parts).rows(rounded.argsort())
