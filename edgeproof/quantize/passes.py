"""The passes over a model: measure what matters, fit each matrix, and tune."""

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.config.recipe import Recipe
from edgeproof.process.count import OnCount
from edgeproof.quantize.allocation import Allocation, Choice, Costs, remainder_layout
from edgeproof.quantize.basis import Bases
from edgeproof.quantize.calibration import split
from edgeproof.quantize.costs import costs_of
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.grid import KEPT
from edgeproof.quantize.outputs import Coupling
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import Quantized, round_to
from edgeproof.quantize.sensitivity import Sensitivity
from edgeproof.quantize.sequential import Sequential
from edgeproof.quantize.simulate import simulate
from edgeproof.quantize.store import REMAINDER, table_name
from edgeproof.quantize.tuning import Tuner
from edgeproof.records.manifest import Tuning

SENSITIVITY_ROWS = 16


class Passes:
    """Each leaves what the next one needs."""

    def __init__(
        self, allocation: Allocation, bases: Bases, rows: Tensor | None, count: OnCount
    ) -> None:
        self.allocation, self.bases, self.count = allocation, bases, count
        self.graph, self.weights, self.scheme = bases.graph, bases.weights, bases.scheme
        self.rows = None if rows is None else split(rows.to(torch.get_default_device()))
        self.units = [unit for unit in allocation.units if unit.layers[0].name not in bases.kept]
        self.couplings: dict[str, Coupling] = {}
        self.targets: Tensor | None = None

    def measure(self, seed: int) -> Costs:
        matrices, methods = self.allocation.matrices, self.bases.methods
        choosing = any(len(matrix.ladder) > 1 for matrix in matrices.values())
        if not self.rows or not (choosing or (self.units and "gptq" in methods)):
            return {}
        sample, table = (
            self.rows[0][:SENSITIVITY_ROWS],
            table_name(self.graph, self.graph.embedding),
        )
        ladder = matrices[table].ladder if table in matrices else ()
        found = Sensitivity(self.graph, self.weights, ladder if len(ladder) > 1 else ())
        found.measure(sample, seed)
        self.couplings = found.couplings() if "gptq" in methods else {}
        return (
            costs_of(self.allocation, self.bases, found, self.couplings, sample) if choosing else {}
        )

    def fit(self, choice: Choice) -> dict[str, str]:
        """Store every matrix, and return the method of each."""
        methods, head = dict.fromkeys(self.bases.kept, KEPT), self.graph.head.name
        self.weights.clear(but=methods)
        units = self.units if self.rows and self.bases.methods else []
        if self.rows and self.bases.methods and head in choice and head not in methods:
            is_fitted = choice[head].bits < 8 or self.scheme.rotated_head
            units = units + [self.allocation.head] * is_fitted
        fitted = {layer.name for unit in units for layer in unit.layers}
        for name, layout in choice.items():
            if name not in fitted and name not in methods:
                weight = self.weights.source(self.allocation.matrices[name].weight)
                self.weights.put_matrix(name, round_to(weight, layout))
                methods[name] = "rounding"
        factor = None
        if self.rows and units:
            fitter = Sequential(self.bases, self.couplings, *self.rows)
            for done, unit in enumerate(units):
                self.count(done, len(units))
                method = fitter.quantize(unit, choice)
                methods |= {layer.name: method for layer in unit.layers}
            factor = fitter.head_factor
            if "tune" in self.bases.methods:
                self.targets = fitter.original_inputs(self.allocation.head)
        if self.scheme.head:
            self._store_remainder(factor)
        return {name: methods[name] for name in choice}

    def tune(self, choice: Choice, kl: float, recipe: Recipe) -> Tuning | None:
        """What is tuned is kept only if it does better on the held-out rows."""
        if not self.rows or self.targets is None or not self.units:
            return None
        (rows, held), tuner = self.rows, Tuner(self.graph, self.weights, self.scheme, self.units)
        steps = tuner.train(rows, self.targets, 60 * recipe.tune_minutes, self.count)
        with self.weights.draft() as draft:
            tuner.store(draft, choice)
            after = simulate(self.graph, draft, self.scheme, held)["kl"]
            if after < kl:
                self.weights.adopt(draft)
        planned = tuner.planned_steps(rows)
        return Tuning(steps=steps, planned_steps=planned, kl_before=kl, kl_after=after)

    def _store_remainder(self, factor: Factor | None) -> None:
        """Plain rounding would undo how GPTQ shaped the head's error."""
        name, table = self.graph.head.name, self.weights.source(self.graph.head.weight)
        head, gain = self.weights.matrix(name), self.weights.gain(name)
        assert head
        assert self.scheme.head
        layout, count = remainder_layout(self.scheme.head), 2 * ROWS
        remainder = Quantized.empty(table, layout)
        for start in range(0, len(table), count):
            part = slice(start, start + count)
            rows = table[part] if gain is None else rotate(table[part] / gain)
            left = rows - head.rows(part).dequantize()
            fitted = gptq(left, factor, layout, search=False) if factor else round_to(left, layout)
            remainder.place(start, fitted)
        self.weights.put_matrix(REMAINDER, remainder)
