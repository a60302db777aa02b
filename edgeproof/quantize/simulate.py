"""Run a quantised model in torch, as its runtime would, without lowering it."""

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear
from edgeproof.quantize.goal import Distance
from edgeproof.quantize.inventory import Matrix
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.network import Kernels, Network
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import Quantized, round_activations
from edgeproof.quantize.store import REMAINDER, RESCORED, Weights


class QuantizedKernels(Kernels):
    """They use what the quantiser has stored so far, and the source for all else."""

    def __init__(self, weights: Weights, scheme: Scheme) -> None:
        super().__init__(weights)
        self.scheme = scheme

    def tensor(self, name: str) -> Tensor:
        tensor = self.weights.tensor(name)
        if self.scheme.float_type == "float32":  # That holds any source exactly.
            return tensor
        return tensor.to(getattr(torch, self.scheme.float_type))

    def lookup(self, table: Matrix, tokens: Tensor) -> Tensor:
        stored = self.weights.matrix(table.name)
        if stored is None:
            return super().lookup(table, tokens)
        rows = stored.rows(tokens).dequantize()
        remainder = self._remainder(table)
        if remainder:
            rows += remainder.rows(tokens).dequantize()
        gain = self.weights.gain(table.name)
        if gain is None:
            return rows
        return rotate(rows) * gain  # A tied table is stored as the head takes it.

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        stored = self.weights.matrix(matrix.name)
        if stored is None:
            return super().linear(matrix, x)
        gain = self.weights.gain(matrix.name)
        if gain is not None:
            x = rotate(x * gain)
        y = multiply(runtime_inputs(x, self.scheme, stored.layout), stored)
        remainder = self._remainder(matrix)
        if remainder:
            best = y.topk(min(RESCORED, y.shape[-1])).indices  # [batch, tokens, RESCORED]
            correction = remainder.rows(best).dequantize() @ x[..., None]
            y.scatter_add_(-1, best, correction[..., 0])
        return y

    def _remainder(self, matrix: Matrix) -> Quantized | None:
        return self.weights.matrix(REMAINDER) if matrix.is_head else None


def runtime_inputs(x: Tensor, scheme: Scheme, layout: Layout) -> Tensor:
    """`x` as the runtime multiplies a matrix in `layout` by it: at 8 bits, if it rounds it."""
    if scheme.one_range:
        return round_activations(x.flatten()).view_as(x)
    if scheme.activation_group:
        return round_activations(x, layout.block or scheme.activation_group)
    return round_activations(x) if scheme.int8_activations else x


def multiply(x: Tensor, matrix: Quantized) -> Tensor:
    """[..., width] -> [..., rows], with only a part of the matrix in floats at a time."""
    y = x.new_empty(*x.shape[:-1], len(matrix.values))
    for out, part in zip(y.split(ROWS, -1), matrix.parts(), strict=True):
        out.copy_(linear(x, part.dequantize()))
    return y


def measure_distance(network: Network, weights: Weights, rows: Tensor) -> Distance:
    """From the original to the model in `weights`, over every position of `rows`."""
    quantized = QuantizedKernels(weights, network.scheme)
    return network.distance(rows, Kernels(weights), quantized)
