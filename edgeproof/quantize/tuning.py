"""After rounding, tune scales and norms so that the logits come closer to the original's."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from edgeproof.process.count import counted
from edgeproof.quantize.backward import frozen_linear, scaled_linear
from edgeproof.quantize.calibration import CalibrationRows
from edgeproof.quantize.inventory import Matrix, Unit
from edgeproof.quantize.network import Kernels, Network
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.scales import storable
from edgeproof.quantize.simulate import QuantizedKernels, measure_distance
from edgeproof.quantize.size import Choice
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import Tuning

RATE = 1e-3
"""At 4 bits, as a share of each number. Every further bit halves the error, and so the rate."""
WARMUP_STEPS = 3
BATCH = 2


class TunedKernels(QuantizedKernels):
    """The quantised model, with a factor near 1 on each number that is tuned.

    Activations are not rounded, which would only add noise. The head stays as it is, since it may
    be the embedding too.
    """

    def __init__(self, network: Network, units: Sequence[Unit]) -> None:
        super().__init__(network.weights, network.scheme)
        self.units = units
        self.integers: dict[str, Quantized] = {}
        for matrix in (*network.inventory.blocks, network.inventory.head):
            stored = self.weights.matrix(matrix.name)
            if stored:
                self.integers[matrix.name] = stored
        self.gains = {name: self.weights.gain(name) for name in self.integers}
        self.norm_offsets = network.norm_offsets()

        self.norm_factors = {
            name: torch.ones(self.weights.tensor(name).shape) for name in self.norm_offsets
        }
        self.scale_factors: dict[str, Tensor] = {}
        self.gain_factors: dict[str, Tensor] = {}
        for unit in units:
            gain_factor = torch.ones(unit.width)  # The runtime rotates a unit's input once.
            for matrix in unit.matrices:
                integers = self.integers[matrix.name]
                groups = integers.scales.shape[1] if integers.bits < 8 else 1
                self.scale_factors[matrix.name] = torch.ones(matrix.rows, groups)
                if self.gains[matrix.name] is not None:
                    self.gain_factors[matrix.name] = gain_factor
        self._last_rotation: tuple[Tensor, Tensor] | None = None

    def factors(self) -> list[Tensor]:
        """All that is trained, each once."""
        groups = (self.norm_factors, self.scale_factors, self.gain_factors)
        return list(dict.fromkeys(factor for group in groups for factor in group.values()))

    def tensor(self, name: str) -> Tensor:
        tensor = super().tensor(name)
        if name not in self.norm_offsets:
            return tensor
        offset = self.norm_offsets[name]
        return (tensor.float() + offset) * self.norm_factors[name] - offset

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        integers = self.integers.get(matrix.name)
        # What a head of two stages gives for the tokens that matter is nearly exact.
        if integers is None or (matrix.is_head and self.scheme.two_stage_head):
            return frozen_linear(x, self.tensor(matrix.weight))
        x = self._rotated(matrix, x)
        scales = integers.scales.float()
        factor = self.scale_factors.get(matrix.name)
        if factor is None:
            return scaled_linear(x, scales, integers)
        if factor.shape[1] == 1:
            return scaled_linear(x, scales, integers) * factor[:, 0]
        return scaled_linear(x, scales * factor, integers)

    def store(self, into: Weights) -> None:
        """Write the tuned numbers, as the file will hold them."""
        dtype = getattr(torch, self.scheme.float_type)
        for name in self.norm_offsets:
            into.put_tensor(name, self.tensor(name).to(dtype).float())
        for name, factor in self.scale_factors.items():
            integers = self.integers[name]
            scales = storable(integers.scales.float() * factor, integers.layout)
            into.put_matrix(name, replace(integers, scales=scales))
            gain = self._gain(name)
            if gain is not None:
                into.put_gain(name, gain)

    def _gain(self, name: str) -> Tensor | None:
        gain = self.gains[name]
        return None if gain is None else gain * self.gain_factors.get(name, 1)

    def _rotated(self, matrix: Matrix, x: Tensor) -> Tensor:
        gain = self._gain(matrix.name)
        if gain is None:
            return x
        if not self._last_rotation or self._last_rotation[0] is not x:
            self._last_rotation = (x, rotate(x * gain))
        return self._last_rotation[1]


def tune(
    network: Network,
    units: Sequence[Unit],
    choice: Choice,
    rows: CalibrationRows,
    kl_before: float,
    minutes: float,
) -> Tuning:
    """One pass over the training rows. Its result is kept only if the held-out KL falls."""
    kernels = TunedKernels(network, units)
    batches = rows.training.split(BATCH)
    bits = min(choice[name].bits for name in kernels.scale_factors)
    steps = _train(network, kernels, batches, RATE * 2.0 ** (4 - bits), minutes)
    with network.weights.draft() as draft:
        kernels.store(draft)
        kl_after = measure_distance(network, draft, rows.held_out).kl
        if kl_after < kl_before:
            network.weights.adopt(draft)
    return Tuning(steps=steps, planned_steps=len(batches), kl_before=kl_before, kl_after=kl_after)


def _train(
    network: Network,
    kernels: TunedKernels,
    batches: Sequence[Tensor],
    rate: float,
    minutes: float,
) -> int:
    """Descend on the KL from the original. Returns how many steps were made in the time."""
    deadline = time.monotonic() + 60 * minutes
    original = Kernels(network.weights)
    factors = [factor.requires_grad_() for factor in kernels.factors()]
    optimizer = torch.optim.Adam(factors, betas=(0.8, 0.98), eps=1e-12, foreach=True)
    for step, batch in enumerate(counted(batches)):
        if time.monotonic() > deadline:
            return step
        schedule = min((step + 1) / WARMUP_STEPS, 1 - step / len(batches))
        optimizer.param_groups[0]["lr"] = rate * schedule
        expected = network.logits(batch, original).softmax(-1)
        with torch.enable_grad():
            logits = network.logits(batch, kernels)
        # The mean KL's gradient, in place, since these have a number for each token of each row.
        logits.backward(expected.sub_(logits.softmax(-1)).div_(-batch.numel()))
        del logits, expected
        optimizer.step()
        optimizer.zero_grad()
    return len(batches)
