"""Quantise unit by unit, each on the output of the units already quantised.

Two copies of the calibration text go through the graph, one through the original weights. Each
unit is fitted to give the original's output from the quantised input, so it also makes up for the
error before it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS, linear
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Graph, Linear
from edgeproof.quantize.allocation import Choice
from edgeproof.quantize.awq import SAMPLE
from edgeproof.quantize.basis import Bases, Basis
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.outputs import Coupling
from edgeproof.quantize.rounding import Quantized, round_to, stack
from edgeproof.quantize.simulate import Simulation, activations, multiply
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import Unit

BATCH = 8
JUDGED_ROWS = 256
"""So many of a layer's rows stand for the rest."""


@dataclass(frozen=True)
class Fit:
    matrices: list[Quantized]
    basis: Basis
    method: str
    factor: Factor | None = None


def token_shares(x: Tensor) -> Tensor:
    """Huge tokens, such as BOS, are scaled down. Not so for the head, which no norm follows."""
    length = x.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    shares: Tensor = (2 * length.median() / length).clamp(max=1)
    return shares


def unit_weight(unit: Unit, weights: Weights) -> Tensor:
    tensors = [weights.source(layer.weight) for layer in unit.layers]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


class Unfolded(Simulation):
    """The quantised stream. It divides by AWQ's scales itself: they are folded after the fact."""

    def __init__(self, graph: Graph, weights: Weights, scheme: Scheme) -> None:
        super().__init__(graph, weights, scheme)
        self.weight = weights.source
        self.current: dict[str, tuple[Basis, Tensor]] = {}

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        if node.name not in self.current:
            return super().linear(node, x)
        basis, matrix = self.current[node.name]
        return linear(activations(basis.inputs(x), self.scheme), matrix)


class Sequential:
    def __init__(
        self, bases: Bases, couplings: Mapping[str, Coupling], rows: Tensor, held: Tensor
    ) -> None:
        self.graph, self.weights, self.scheme = bases.graph, bases.weights, bases.scheme
        self.bases, self.methods, self.couplings = bases, bases.methods, couplings
        self.original = Evaluator(self.graph, self.weights.source)
        self.quantized = Unfolded(self.graph, self.weights, self.scheme)
        batches = [held[:BATCH], *rows.split(BATCH)]
        self.streams = [({"tokens": batch}, {"tokens": batch}) for batch in batches]
        self.position, self.count = 0, rows.numel()
        self.head_factor: Factor | None = None

    def quantize(self, unit: Unit, choice: Choice) -> str:
        """Store the unit's integers, and return the method that won. Call in the graph's order."""
        self._advance(unit)
        sources = [self.weights.source(layer.weight) for layer in unit.layers]
        layouts = [choice[layer.name] for layer in unit.layers]
        plain = Fit(
            list(map(round_to, sources, layouts)), Basis(torch.ones(unit.width)), "rounding"
        )
        fits = (plain, self._fit(unit, layouts))
        held = self._inputs(unit, *self.streams[0])
        best = min(fits, key=lambda fit: self._error(fit, sources, *held))

        if best.basis.fold:
            best.basis.fold.apply(best.basis.scale, self.weights, choice)
        for layer, matrix in zip(unit.layers, best.matrices, strict=True):
            self.weights.put_matrix(layer.name, matrix)
            if best.basis.rotated:
                self.weights.put_gain(layer.name, 1 / best.basis.scale)
            if layer is self.graph.head:
                self.head_factor = best.factor
            else:
                self.quantized.current[layer.name] = (best.basis, matrix.dequantize())
        return best.method

    def original_inputs(self, unit: Unit) -> Tensor:
        """[rows, tokens, width]."""
        self._advance(unit)
        return torch.cat([exact[unit.source] for exact, _ in self.streams[1:]])

    def _advance(self, unit: Unit) -> None:
        for exact, rounded in self.streams:
            self.original.advance(exact, self.position, unit.start)
            self.quantized.advance(rounded, self.position, unit.start)
        for node in self.graph.nodes[self.position : unit.start]:
            self.quantized.current.pop(node.name, None)
        self.position = unit.start

    def _inputs(
        self, unit: Unit, exact: dict[str, Tensor], rounded: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Both streams' inputs, [tokens, width]."""
        x, y = exact[unit.source].flatten(0, 1), rounded[unit.source].flatten(0, 1)
        if self.graph.head in unit.layers:
            return x, y
        share = token_shares(x)
        return x * share, y * share

    def _fitted(self, unit: Unit) -> Iterator[tuple[Tensor, Tensor]]:
        return (self._inputs(unit, *pair) for pair in self.streams[1:])

    def _moments(self, unit: Unit) -> tuple[Tensor, Tensor | None]:
        """The Hessian or its diagonal, and how the error in the input goes with the input."""
        if "gptq" not in self.methods:
            energies = [x.square().sum(0) for _, x in self._fitted(unit)]
            return torch.stack(energies).sum(0) / self.count, None
        hessian, drift = torch.zeros(unit.width, unit.width), torch.zeros(unit.width, unit.width)
        for exact, rounded in self._fitted(unit):
            columns = rounded.T.contiguous()
            hessian.add_(linear(columns, columns), alpha=1 / self.count)
            drift.add_(linear(exact.T - columns, columns), alpha=1 / self.count)
        # A tied head is the embedding too, so it stays near its weights.
        return hessian, None if self.graph.head in unit.layers else drift

    def _fit(self, unit: Unit, layouts: list[Layout]) -> Fit:
        weight, (moments, drift) = unit_weight(unit, self.weights), self._moments(unit)
        pull = None if drift is None else weight.float() @ drift
        del drift
        sample = next(self._fitted(unit))[1][:SAMPLE]
        narrowest = min(layouts, key=lambda layout: layout.bits)
        basis, factor = self.bases.choose(unit, weight, moments, sample, narrowest)
        energy = None if factor else basis.energy(moments)
        del moments
        if factor and pull is not None:
            change = factor.solve(basis.inputs(pull))
            weight = basis.weights(weight) + self._trust(unit, weight, basis, change) * change

        matrices, sizes = [], [layer.shape[0] for layer in unit.layers]
        for layer, layout, rows in zip(unit.layers, layouts, weight.split(sizes), strict=True):
            round_rows = partial(self._round, layout=layout, factor=factor, energy=energy)
            if pull is None:  # In parts, since it may be a vocabulary's.
                parts = rows.split(4 * ROWS)
                matrices.append(stack(round_rows(basis.weights(part)) for part in parts))
            elif layout.bits < 8 and (coupling := self.couplings.get(layer.name)):
                matrices.append(coupling.round(rows, round_rows))
            else:
                matrices.append(round_rows(rows))
        unused = {"tune": True, "awq": not basis.fold, "rotate": not basis.rotated}
        used = [each for each in dict.fromkeys((*self.methods, "rotate")) if not unused.get(each)]
        return Fit(matrices, basis, "+".join(used) or "search", factor)

    def _trust(self, unit: Unit, weight: Tensor, basis: Basis, change: Tensor) -> float:
        """The share of a correction that does most good on held-out text. The rest is overfit."""
        exact, rounded = self._inputs(unit, *self.streams[0])
        rows = slice(None, None, len(weight) // JUDGED_ROWS + 1)
        wanted = linear(exact - rounded, weight[rows].float().contiguous())
        given = linear(basis.inputs(rounded), change[rows].contiguous())
        return float(((wanted * given).sum() / (given.square().sum() + 1e-30)).clamp(0, 1))

    def _round(
        self, rows: Tensor, layout: Layout, factor: Factor | None, energy: Tensor | None
    ) -> Quantized:
        search = "search" in self.methods or "awq" in self.methods
        if factor:
            return gptq(rows, factor, layout, search)
        # AWQ weighs each column's error by its input; the plain search weighs all alike.
        importance = energy if "awq" in self.methods else torch.ones(rows.shape[1])
        return round_to(rows, layout, importance if search else None)

    def _error(self, fit: Fit, sources: list[Tensor], exact: Tensor, rounded: Tensor) -> float:
        """On held-out text."""
        x, total = activations(fit.basis.inputs(rounded), self.scheme), 0.0
        for matrix, weight in zip(fit.matrices, sources, strict=True):
            step = len(weight) // JUDGED_ROWS + 1
            rows = slice(None, None, step)
            miss = multiply(x, matrix.rows(rows)) - linear(exact, weight[rows].float().contiguous())
            total += step * float(miss.square().sum())
        return total
