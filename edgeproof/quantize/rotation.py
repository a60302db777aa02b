"""Spread a layer's outliers over their neighbours, by a Hadamard matrix on each block of inputs.

Ashkboos et al., arXiv 2404.00456. The weights take the same matrix, which is its own inverse.
"""

import math

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import linear
from edgeproof.quantize.layout import ROTATION_BLOCK

INPUT_POWER = 0.15
WEIGHT_POWER = 0.35
"""Powers of the columns' energies. With both at 0.25, neither side would have more outliers."""


def hadamard(width: int) -> Tensor:
    """The symmetric, orthogonal matrix for one block of an input of this width, [block, block]."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    matrix = torch.ones(1, 1)
    while len(matrix) < math.gcd(width, ROTATION_BLOCK):
        matrix = torch.kron(pair, matrix)
    return matrix / math.sqrt(len(matrix))


def rotate(x: Tensor) -> Tensor:
    """`x` with each block of its last axis mixed."""
    matrix = hadamard(x.shape[-1])
    return linear(x.reshape(-1, len(matrix)), matrix).view(x.shape)


def balance(weight: Tensor, energy: Tensor, max_log: float) -> Tensor:
    """What to divide the inputs by, [width], so that no column drowns those it is mixed with."""
    weight_energy = weight[:: len(weight) // 4096 + 1].float().square().mean(0)
    log = INPUT_POWER * energy.clamp(min=1e-20).log()
    log -= WEIGHT_POWER * weight_energy.clamp(min=1e-20).log()
    return (log - log.median()).clamp(-max_log, max_log).exp()
