"""Linear layers that keep no fp32 copy of their weights for the backward pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear, widened_matmul
from edgeproof.quantize.rounding import Quantized


class Frozen(torch.autograd.Function):
    """The weight may be of any type, integers included."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return widened_matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        parts = zip(gradient.split(ROWS, -1), ctx.weight.split(ROWS), strict=True)
        return sum(part @ rows.float() for part, rows in parts), None


class Scaled(torch.autograd.Function):
    """A quantised matrix with other scales."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, matrix: Quantized) -> Tensor:
        ctx.x, ctx.matrix = x.detach(), replace(matrix, scales=scales.detach())
        return torch.cat([linear(x, part.dequantize()) for part in ctx.matrix.parts()], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pairs = list(zip(gradient.split(ROWS, -1), ctx.matrix.parts(), strict=True))
        of_x = sum(rows @ part.dequantize() for rows, part in pairs)
        if not ctx.needs_input_grad[1]:
            return of_x, None, None
        x, group = ctx.x.flatten(0, 1), ctx.matrix.group
        of_weights = ((rows.flatten(0, 1).T @ x).mul_(part.values) for rows, part in pairs)
        return of_x, torch.cat([w.unflatten(1, (-1, group)).sum(-1) for w in of_weights]), None


def frozen(x: Tensor, weight: Tensor) -> Tensor:
    y: Tensor = Frozen.apply(x, weight)
    return y


def scaled(x: Tensor, scales: Tensor, matrix: Quantized) -> Tensor:
    """With one scale a row, its gradient needs none of the weights'."""
    if scales.shape[1] == 1:
        return frozen(x, matrix.values) * scales[:, 0]
    y: Tensor = Scaled.apply(x, scales, matrix)
    return y
