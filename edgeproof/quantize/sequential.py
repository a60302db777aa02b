"""Store a whole model's integers for one choice of layouts, a unit at a time."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate

import torch

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.process.count import reached
from edgeproof.quantize.basis import BasisSearch
from edgeproof.quantize.calibration import CalibrationRows
from edgeproof.quantize.coupling import Coupling
from edgeproof.quantize.fitting import ROUNDING, Fit, UnitFitter
from edgeproof.quantize.gptq import gptq
from edgeproof.quantize.grid import KEPT
from edgeproof.quantize.inventory import Matrix, Part, Unit
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import Quantized, round_to
from edgeproof.quantize.size import Choice, SizeModel
from edgeproof.quantize.store import REMAINDER, Weights
from edgeproof.quantize.streams import Streams

HEAD_WORK = 0.2
"""What a head's weight takes beside a block's, since no tokens pass through it."""


@dataclass(frozen=True)
class Sequential:
    sizes: SizeModel
    bases: BasisSearch
    couplings: Mapping[str, Coupling]
    rows: CalibrationRows | None

    @property
    def weights(self) -> Weights:
        return self.bases.network.weights

    def quantize(self, choice: Choice) -> dict[str, str]:
        """Store every matrix in its layout, and return the method of each, by its name."""
        methods = dict.fromkeys(self.bases.kept, KEPT)
        self.weights.clear(but=methods)
        units = self._units_to_fit(choice)
        fitted = {matrix.name for unit in units for matrix in unit.matrices}
        for name, layout in choice.items():
            if name not in fitted and name not in methods:
                methods[name] = self._round(self.sizes.matrices[name], layout)

        head_fit = None
        if self.rows and units:
            with closing(Streams(self.bases.network, self.rows)) as streams:
                fitter = UnitFitter(self.bases, self.couplings, streams)
                work = list(map(_work_of, units))
                for unit, done in zip(units, accumulate(work, initial=0), strict=False):
                    reached(done, sum(work))
                    fit = fitter.fit(unit, [choice[matrix.name] for matrix in unit.matrices])
                    self._store(unit, fit, streams)
                    methods |= {matrix.name: fit.method for matrix in unit.matrices}
                    if unit.first.is_head:
                        head_fit = fit
                    del fit  # Its factor is as large as a Hessian.
        if self.sizes.scheme.remainder:
            self._store_remainder(self.sizes.scheme.remainder, head_fit)
        return {name: methods[name] for name in choice}

    def _units_to_fit(self, choice: Choice) -> list[Unit]:
        """In order of execution. Other matrices are rounded without calibration."""
        if not self.rows or not self.bases.methods:
            return []
        units = list(self.sizes.units)
        for head in self.sizes.inventory.head_units:
            layout = choice.get(head.first.name)
            if layout and (layout.bits < 8 or self.sizes.scheme.rotated_head):
                units.append(head)
        return [u for u in units if u.first.observed and u.first.name not in self.bases.kept]

    def _round(self, matrix: Matrix, layout: Layout) -> str:
        """Store a matrix without calibration, and return the method."""
        cannot_be_fitted = not matrix.observed or matrix.part == Part.EMBEDDING
        search = bool(self.bases.methods) and cannot_be_fitted and layout.bits < 8
        importance = torch.ones(matrix.width) if search else None
        weight = self.weights.source(matrix.weight)
        self.weights.put_matrix(matrix.name, round_to(weight, layout, importance))
        return "search" if search else ROUNDING

    def _store(self, unit: Unit, fit: Fit, streams: Streams) -> None:
        if fit.basis.fold:
            fit.basis.fold.apply(fit.basis.scale, self.weights)
        for matrix, integers in zip(unit.matrices, fit.integers, strict=True):
            self.weights.put_matrix(matrix.name, integers)
            if fit.basis.rotated:
                self.weights.put_gain(matrix.name, 1 / fit.basis.scale)
            if not matrix.is_head:
                streams.add(matrix, fit.basis, integers)

    def _store_remainder(self, layout: Layout, head_fit: Fit | None) -> None:
        """Store what the head's integers leave out of its weights."""
        head = self.sizes.inventory.head
        table = self.weights.source(head.weight)
        integers = self.weights.matrix(head.name)
        assert integers
        gain = self.weights.gain(head.name)
        remainder = Quantized.empty(table, layout)
        for start in range(0, len(table), 2 * ROWS):
            part = slice(start, start + 2 * ROWS)
            rows = table[part] if gain is None else rotate(table[part] / gain)
            left_out = rows - integers.rows(part).dequantize()
            if head_fit and head_fit.factor:  # Plain rounding would undo how GPTQ shaped the error.
                remainder.place(start, gptq(left_out, head_fit.factor, layout, search=False))
            else:
                remainder.place(start, round_to(left_out, layout))
        self.weights.put_matrix(REMAINDER, remainder)


def _work_of(unit: Unit) -> float:
    """For the progress bar."""
    return sum(matrix.size for matrix in unit.matrices) * (HEAD_WORK if unit.first.is_head else 1)
