"""Spread a layer's outliers over their neighbours, by a Hadamard matrix on each block of inputs.

Ashkboos et al., arXiv 2404.00456. The weights take the same matrix, which is its own inverse.
"""

import math

import torch
from torch import Tensor

BLOCK = 64
INPUT_POWER, WEIGHT_POWER = 0.15, 0.35
"""Of the columns' energies. With both at 0.25, neither side would have more outliers."""


def hadamard(width: int) -> Tensor:
    """The symmetric, orthogonal matrix for one block of an input of this width."""
    matrix, pair = torch.ones(1, 1), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    while len(matrix) < math.gcd(width, BLOCK):
        matrix = torch.kron(pair, matrix)
    return matrix / math.sqrt(len(matrix))


def rotate(x: Tensor) -> Tensor:
    matrix = hadamard(x.shape[-1])
    return (x.reshape(-1, len(matrix)) @ matrix).view(x.shape)


def balance(weight: Tensor, energy: Tensor, reach: float) -> Tensor:
    """What to divide the inputs by, so that no column drowns those that it is mixed with."""
    spread = weight[:: len(weight) // 4096 + 1].float().square().mean(0)
    log = INPUT_POWER * energy.clamp(min=1e-20).log() - WEIGHT_POWER * spread.clamp(min=1e-20).log()
    return (log - log.median()).clamp(-reach, reach).exp()
