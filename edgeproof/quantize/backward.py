"""A linear layer that keeps no fp32 copy of its weights for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear, widened_matmul


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return widened_matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        parts = zip(gradient.split(ROWS, -1), ctx.weight.split(ROWS), strict=True)
        return sum(linear(part, rows.float().T) for part, rows in parts), None


def frozen_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, with a gradient for `x` alone. The weight may be of any type."""
    y: Tensor = _FrozenLinear.apply(x, weight)
    return y
