"""Linear layers that keep no fp32 copy of their weights for the backward pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear, widened_matmul
from edgeproof.quantize.rounding import Quantized


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return widened_matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        parts = zip(gradient.split(ROWS, -1), ctx.weight.split(ROWS), strict=True)
        return sum(linear(part, rows.float().T) for part, rows in parts), None


class _ScaledLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, matrix: Quantized) -> Tensor:
        ctx.x = x.detach()
        ctx.matrix = replace(matrix, scales=scales.detach())
        return torch.cat([linear(x, part.dequantize()) for part in ctx.matrix.parts()], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pairs = list(zip(gradient.split(ROWS, -1), ctx.matrix.parts(), strict=True))
        x_gradient = sum(outputs @ part.dequantize() for outputs, part in pairs)
        if not ctx.needs_input_grad[1]:
            return x_gradient, None, None
        x = ctx.x.flatten(0, -2)
        scale_gradients = []
        for outputs, part in pairs:
            by_weight = (outputs.flatten(0, -2).T @ x).mul_(part.values)  # [rows, width]
            scale_gradients.append(by_weight.unflatten(1, (-1, part.group)).sum(-1))
        return x_gradient, torch.cat(scale_gradients), None


def frozen_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, with a gradient for `x` alone. The weight may be of any type."""
    y: Tensor = _FrozenLinear.apply(x, weight)
    return y


def scaled_linear(x: Tensor, scales: Tensor, matrix: Quantized) -> Tensor:
    """`x` times the matrix's integers under other `scales`, with gradients for `x` and those."""
    if scales.shape[1] == 1:  # A row's one scale can be applied to its output.
        return frozen_linear(x, matrix.values) * scales[:, 0]
    y: Tensor = _ScaledLinear.apply(x, scales, matrix)
    return y
