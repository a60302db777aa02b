"""Multiply by a matrix of any float type in fp32, without an fp32 copy of a vocabulary's table."""

import torch
import torch.nn.functional as F
from torch import Tensor

ROWS = 4096
STRIP = 192
CACHED_WEIGHTS = 2**19
FEW_TOKENS = 16
"""With few tokens the widening is most of the work, and is quickest within the CPU's cache."""
BY_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
"""On AMD, torch's default leaves AVX-512 unused, and takes twice the time. Without, it wins."""


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, with no gradient."""
    if not (x.is_cpu and BY_ONEDNN):
        return F.linear(x, weight)
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return y


def add_gram_(total: Tensor, columns: Tensor) -> None:
    """Add `columns @ columns.T` to the lower triangle, in half the time of the whole product.

    `mirror_` makes the sum whole.
    """
    for start in range(0, len(columns), STRIP):
        strip = slice(start, start + STRIP)
        total[start:, strip] += linear(columns[start:], columns[strip])


def mirror_(square: Tensor) -> Tensor:
    """Copy the lower triangle to the upper."""
    return square.tril_().add_(square.tril(-1).T)


def widened_matmul(x: Tensor, weight: Tensor) -> Tensor:
    width = weight.shape[1]
    few = x.is_cpu and x.numel() <= FEW_TOKENS * width
    step = max(64, CACHED_WEIGHTS // width) if few else ROWS
    if weight.dtype == torch.float32 or len(weight) <= step:
        return linear(x, weight.float())
    # One buffer for all parts: freeing each between small results fragments the heap by gigabytes.
    y = x.new_empty(*x.shape[:-1], len(weight))
    buffer = x.new_empty(step, width)
    for rows, out in zip(weight.split(step), y.split(step, -1), strict=True):
        out.copy_(linear(x, buffer[: len(rows)].copy_(rows)))
    return y
