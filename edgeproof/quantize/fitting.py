"""Fit one unit's integers to give the original's output from the quantised stream's input.

So each unit also makes up for the error of those before it: in its input, and in the residual
stream if it adds to that.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, add_gram_, linear, mirror_
from edgeproof.quantize.awq import SAMPLE
from edgeproof.quantize.basis import Basis, BasisSearch
from edgeproof.quantize.coupling import Coupling
from edgeproof.quantize.gptq import ExpertFactors, Factor, expert_hessians, gptq
from edgeproof.quantize.inventory import Unit
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized, concatenate, round_to
from edgeproof.quantize.simulate import multiply, runtime_inputs
from edgeproof.quantize.store import Weights
from edgeproof.quantize.streams import Inputs, Streams

ROUNDING = "rounding"
JUDGED_ROWS = 256
"""So many of a matrix's rows stand for the rest on the held-out tokens."""


@dataclass(frozen=True)
class Fit:
    integers: list[Quantized]
    """For each of the unit's matrices."""
    basis: Basis
    method: str
    factor: Factor | ExpertFactors | None = None


@dataclass(frozen=True)
class UnitFitter:
    bases: BasisSearch
    couplings: Mapping[str, Coupling]
    streams: Streams

    @property
    def methods(self) -> Collection[str]:
        return self.bases.methods

    @property
    def weights(self) -> Weights:
        return self.bases.network.weights

    def fit(self, unit: Unit, layouts: list[Layout]) -> Fit:
        """The methods' fit, or plain rounding if that does as well on the held-out tokens."""
        sources = [self.weights.source(matrix.weight) for matrix in unit.matrices]
        plain = Fit(list(map(round_to, sources, layouts)), Basis.unchanged(unit.width), ROUNDING)
        calibrated = self._calibrated(unit, layouts)
        held_out = self.streams.held_out(unit)
        return min(plain, calibrated, key=lambda fit: self._error(fit, sources, held_out))

    def _calibrated(self, unit: Unit, layouts: list[Layout]) -> Fit:
        weight = joined_weight(unit, self.weights)
        moments, drift = self._moments(unit, weight)
        sample = next(self.streams.training(unit)).quantized[:SAMPLE]
        narrowest = min(layouts, key=lambda layout: layout.bits)
        basis, factor = self.bases.choose(unit, weight, moments, sample, narrowest)
        energy = None if factor else basis.energy(moments)
        del moments  # A large model's Hessian is 400 MB.

        if unit.first.is_head:  # In parts, since it has a row for each token.
            round_rows = partial(self._round, layout=layouts[0], factor=factor, energy=energy)
            head = concatenate(round_rows(basis.weights(rows)) for rows in weight.split(4 * ROWS))
            return Fit([head], basis, self._method_name(basis), factor)

        target = basis.weights(weight)
        if isinstance(factor, Factor) and drift is not None:
            correction = factor.solve(basis.inputs(drift))
            if unit.widens:
                correction = linear(weight.float(), correction.T)
            target = target + self._useful_share(unit, weight, basis, correction) * correction
        targets = target.split([matrix.rows for matrix in unit.matrices])
        integers = []
        for matrix, layout, rows in zip(unit.matrices, layouts, targets, strict=True):
            round_rows = partial(self._round, layout=layout, factor=factor, energy=energy)
            coupling = self.couplings.get(matrix.name)
            if coupling and layout.bits < 8:
                integers.append(coupling.round(rows, round_rows))
            else:
                integers.append(round_rows(rows))
        return Fit(integers, basis, self._method_name(basis), factor)

    def _moments(self, unit: Unit, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The quantised input's moments, as `BasisSearch.choose` takes them, and the drift.

        The drift is how the inherited error goes with each input. It is of the output's error,
        [rows, width], or of the input's, [width, width], where that is less work.
        """
        batches = self.streams.training(unit)
        tokens = self.streams.tokens
        if "gptq" not in self.methods:
            energies = [batch.quantized.square().sum(0) for batch in batches]
            return torch.stack(energies).sum(0) / tokens, None
        if unit.first.experts > 1:  # The streams may choose other experts, which is no drift.
            hessians = torch.zeros(())
            for batch in batches:
                hessians = hessians + expert_hessians(batch.quantized, unit.first.experts)
            return hessians / tokens, None
        # Weights with another use must stay near the source's. A head may be the embedding too.
        corrects = self.bases.network.corrects_drift and not (unit.first.is_head or unit.reused)
        hessian = torch.zeros(unit.width, unit.width)
        drift = torch.zeros(min(weight.shape), unit.width)
        for batch in batches:
            columns = batch.quantized.T.contiguous()
            add_gram_(hessian, columns)
            if corrects and unit.widens:
                drift += linear((batch.original - batch.quantized).T.contiguous(), columns)
            elif corrects:
                drift += linear(batch.shortfall(weight).T.contiguous(), columns)
        return mirror_(hessian.div_(tokens)), drift.div_(tokens) if corrects else None

    def _useful_share(self, unit: Unit, weight: Tensor, basis: Basis, correction: Tensor) -> float:
        """The share of a correction that does most good on held-out tokens. The rest is overfit."""
        inputs = self.streams.held_out(unit)
        rows = slice(None, None, len(weight) // JUDGED_ROWS + 1)
        wanted = inputs.shortfall(weight, rows)
        given = linear(basis.inputs(inputs.quantized), correction[rows].contiguous())
        return float(((wanted * given).sum() / (given.square().sum() + 1e-30)).clamp(0, 1))

    def _round(
        self,
        rows: Tensor,
        layout: Layout,
        factor: Factor | ExpertFactors | None,
        energy: Tensor | None,
    ) -> Quantized:
        search = "search" in self.methods or "awq" in self.methods
        if factor:
            return gptq(rows, factor, layout, search)
        # AWQ weighs each column's error by its input; the plain search weighs all alike.
        importance = energy if "awq" in self.methods else torch.ones(rows.shape[1])
        return round_to(rows, layout, importance if search else None)

    def _method_name(self, basis: Basis) -> str:
        """The methods that took effect, such as `search+gptq+rotate`."""
        used = dict.fromkeys((*self.methods, "rotate"))
        if not basis.fold:
            used.pop("awq", None)
        if not basis.rotated:
            used.pop("rotate")
        return "+".join(used) or "search"

    def _error(self, fit: Fit, sources: list[Tensor], inputs: Inputs) -> float:
        """The squared error of the unit's outputs."""
        in_basis = fit.basis.inputs(inputs.quantized)
        total = 0.0
        for integers, weight in zip(fit.integers, sources, strict=True):
            x = runtime_inputs(in_basis, self.bases.network.scheme, integers.layout)
            stride = len(weight) // JUDGED_ROWS + 1
            rows = slice(None, None, stride)
            expected = inputs.wanted(weight, rows)
            total += stride * float((multiply(x, integers.rows(rows)) - expected).square().sum())
        return total


def joined_weight(unit: Unit, weights: Weights) -> Tensor:
    """The source's weights of all the unit's matrices, [their rows, width]."""
    tensors = [weights.source(matrix.weight) for matrix in unit.matrices]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
