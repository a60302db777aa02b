"""The calibration rows on their way through the original, and through what is quantised so far."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import linear
from edgeproof.quantize.basis import Basis
from edgeproof.quantize.calibration import CalibrationRows
from edgeproof.quantize.inventory import Matrix, Unit
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.network import Kernels, Network
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.simulate import QuantizedKernels, runtime_inputs
from edgeproof.quantize.store import Weights

BATCH = 8
ALL = slice(None)


@dataclass(frozen=True)
class Inputs:
    """What a unit reads from one batch in each stream, [tokens, width]."""

    original: Tensor
    quantized: Tensor
    residual_error: Tensor | None = None
    """[tokens, rows]: what the quantised stream lacks in the sum that the output is added to."""

    def shortfall(self, weight: Tensor, rows: slice = ALL) -> Tensor:
        """What the source's weights would leave the quantised stream short of, [tokens, rows]."""
        return self._for_residual(self.original - self.quantized, weight, rows)

    def wanted(self, weight: Tensor, rows: slice = ALL) -> Tensor:
        """The output that would bring the quantised stream to the original's, [tokens, rows]."""
        return self._for_residual(self.original, weight, rows)

    def _for_residual(self, x: Tensor, weight: Tensor, rows: slice) -> Tensor:
        y = linear(x, weight[rows].float().contiguous())
        return y if self.residual_error is None else y.add_(self.residual_error[:, rows])


@dataclass
class _Fitted:
    basis: Basis
    layout: Layout
    weight: Tensor
    """Dequantised once for all batches."""
    uses_left: int


class _UnfoldedKernels(QuantizedKernels):
    """They divide by AWQ's scales themselves, since a batch has passed the fold by then."""

    def __init__(self, weights: Weights, scheme: Scheme) -> None:
        super().__init__(weights, scheme)
        self.fitted: dict[str, _Fitted] = {}

    def tensor(self, name: str) -> Tensor:
        return self.weights.source(name)

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        fitted = self.fitted.get(matrix.name)
        if fitted is None:
            return super().linear(matrix, x)
        fitted.uses_left -= 1
        if not fitted.uses_left:
            del self.fitted[matrix.name]
        x = runtime_inputs(fitted.basis.inputs(x), self.scheme, fitted.layout)
        return linear(x, fitted.weight)


class Streams:
    """Ask for each unit's inputs in order of execution, and `add` its matrices before the next."""

    def __init__(self, network: Network, rows: CalibrationRows) -> None:
        self.tokens = rows.training.numel()
        self._kernels = _UnfoldedKernels(network.weights, network.scheme)
        original = Kernels(network.weights)
        self._passes = [
            (network.start(batch, original), network.start(batch, self._kernels))
            for batch in (rows.held_out[:BATCH], *rows.training.split(BATCH))
        ]

    def held_out(self, unit: Unit) -> Inputs:
        return self._inputs(unit, 0)

    def training(self, unit: Unit) -> Iterator[Inputs]:
        return (self._inputs(unit, batch) for batch in range(1, len(self._passes)))

    def add(self, matrix: Matrix, basis: Basis, integers: Quantized) -> None:
        """Give the quantised stream a matrix that has just been fitted."""
        fitted = _Fitted(basis, integers.layout, integers.dequantize(), len(self._passes))
        self._kernels.fitted[matrix.name] = fitted

    def close(self) -> None:
        for original, quantized in self._passes:
            original.close()
            quantized.close()

    def _inputs(self, unit: Unit, batch: int) -> Inputs:
        original_pass, quantized_pass = self._passes[batch]
        original = original_pass.input_of(unit).flatten(0, -2)
        quantized = quantized_pass.input_of(unit).flatten(0, -2)
        if unit.first.is_head:  # No norm follows it, so its large tokens do count for more.
            return Inputs(original, quantized)
        weights = token_weights(original)
        residual = original_pass.residual_of(unit)
        quantized_residual = quantized_pass.residual_of(unit)
        if residual is None or quantized_residual is None:
            return Inputs(original * weights, quantized * weights)
        weights = torch.minimum(weights, token_weights(residual.flatten(0, -2)))
        error = (residual - quantized_residual).flatten(0, -2)
        return Inputs(original * weights, quantized * weights, error.mul_(weights))


def token_weights(x: Tensor) -> Tensor:
    """Factors, [tokens, 1], that keep huge tokens such as BOS from drowning the others."""
    length = x.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    weights: Tensor = (2 * length.median() / length).clamp(max=1)
    return weights
