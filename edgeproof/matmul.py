"""Multiply by a 16-bit matrix in fp32, without an fp32 copy of a whole vocabulary's table."""

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS = 4096


def widened_matmul(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32 or len(weight) <= ROWS:
        return F.linear(x, weight.float())
    return torch.cat([F.linear(x, rows.float()) for rows in weight.split(ROWS)], -1)
