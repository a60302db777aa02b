"""Multiply by a 16-bit matrix in fp32, without an fp32 copy of a whole vocabulary's table."""

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS = 4096


def widened_matmul(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32 or len(weight) <= ROWS:
        return F.linear(x, weight.float())
    # One buffer for all parts: freeing each between small results fragments the heap by gigabytes.
    y, buffer = x.new_empty(*x.shape[:-1], len(weight)), x.new_empty(ROWS, weight.shape[1])
    for rows, out in zip(weight.split(ROWS), y.split(ROWS, -1), strict=True):
        out.copy_(F.linear(x, buffer[: len(rows)].copy_(rows)))
    return y
