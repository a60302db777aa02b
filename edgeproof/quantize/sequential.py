"""Quantise unit by unit, each on the output of the units already quantised.

Two copies of the calibration text go through the graph, one through the original weights. Each
unit is fitted to give the original's output from the quantised input, so it also makes up for the
error before it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import linear
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Graph, Linear
from edgeproof.quantize.awq import SAMPLE, Fold, find_fold, search_scale
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.rounding import Quantized, round_activations, round_to
from edgeproof.quantize.simulate import Simulation, multiply
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import Unit

BATCH = 8


@dataclass(frozen=True)
class Fit:
    matrix: Quantized
    scale: Tensor
    """What the input is divided by."""
    method: str


class Unfolded(Simulation):
    """The quantised stream. It divides by AWQ's scales itself: they are folded after the fact."""

    def __init__(self, graph: Graph, weights: Weights, scheme: Scheme) -> None:
        super().__init__(graph, weights, scheme)
        self.weight = weights.source
        self.current: dict[str, tuple[Tensor, Tensor]] = {}

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        scale, matrix = self.current[node.name]
        x = x / scale
        return linear(round_activations(x) if self.scheme.int8_activations else x, matrix)


class Sequential:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        scheme: Scheme,
        methods: Collection[str],
        rows: Tensor,
        held: Tensor,
    ) -> None:
        self.graph, self.weights, self.scheme, self.methods = graph, weights, scheme, methods
        self.original = Evaluator(graph, weights.source)
        self.quantized = Unfolded(graph, weights, scheme)
        batches = [held[:BATCH], *rows.split(BATCH)]
        self.streams = [({"tokens": batch}, {"tokens": batch}) for batch in batches]
        self.position, self.count = 0, rows.numel()

    def quantize(self, unit: Unit, layout: Layout) -> str:
        """Store the unit's integers, and return the method that won. Call in the graph's order."""
        for exact, rounded in self.streams:
            self.original.advance(exact, self.position, unit.start)
            self.quantized.advance(rounded, self.position, unit.start)
        for node in self.graph.nodes[self.position : unit.start]:
            self.quantized.current.pop(node.name, None)
        self.position = unit.start

        tensors = [self.weights.source(layer.weight) for layer in unit.layers]
        weight = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
        is_head = self.graph.head in unit.layers
        fold = find_fold(self.graph, unit) if "awq" in self.methods and not is_head else None
        plain = Fit(round_to(weight, layout), torch.ones(unit.width), "rounding")
        fits = (plain, self._fit(unit, weight, layout, fold))
        held = self._inputs(unit, *self.streams[0])
        best = min(fits, key=lambda fit: self._error(fit, weight, *held))

        if fold and best is not plain:
            layouts = {int(each.bits): each for each in (self.scheme.low, self.scheme.high) if each}
            fold.apply(best.scale, self.weights, layouts)
        start = 0
        for layer, count in zip(unit.layers, unit.rows, strict=True):
            matrix = best.matrix.rows(slice(start, start := start + count))
            self.weights.put_matrix(layer.name, matrix)
            if not is_head:
                self.quantized.current[layer.name] = (best.scale, matrix.dequantize())
        return best.method

    def _inputs(
        self, unit: Unit, exact: dict[str, Tensor], rounded: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Both streams' inputs, [tokens, width]. Huge tokens, such as BOS, are scaled down."""
        x, y = exact[unit.source].flatten(0, 1), rounded[unit.source].flatten(0, 1)
        if self.graph.head in unit.layers:
            return x, y  # No norm follows the head: a large input is a large error.
        length = x.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        share = (2 * length.median() / length).clamp(max=1)
        return x * share, y * share

    def _fitted(self, unit: Unit) -> Iterator[tuple[Tensor, Tensor]]:
        return (self._inputs(unit, *pair) for pair in self.streams[1:])

    def _moments(self, unit: Unit, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The Hessian, and how far the error in the input pulls the weights."""
        hessian, drift = torch.zeros(unit.width, unit.width), torch.zeros(unit.width, unit.width)
        for exact, rounded in self._fitted(unit):
            columns = rounded.T.contiguous()
            hessian.add_(linear(columns, columns), alpha=1 / self.count)
            drift.add_(linear(exact.T - columns, columns), alpha=1 / self.count)
        # A tied head is the embedding too, so it stays near its weights.
        return hessian, None if self.graph.head in unit.layers else weight.float() @ drift

    def _fit(self, unit: Unit, weight: Tensor, layout: Layout, fold: Fold | None) -> Fit:
        width, factor = unit.width, None
        if "gptq" in self.methods:
            hessian, pull = self._moments(unit, weight)
            factor = Factor.of(hessian)
            del hessian
            importance = factor.importance
            if pull is not None:
                weight = weight.float() + factor.solve(pull)
        else:
            energies = [x.square().sum(0) for _, x in self._fitted(unit)]
            importance = torch.stack(energies).sum(0) / self.count

        scale = torch.ones(width)
        if fold:
            sample = next(self._fitted(unit))[1][:SAMPLE] if self.scheme.int8_activations else None
            scale = search_scale(weight, importance, sample, fold, layout)
            scale = fold.realised(scale, self.weights, getattr(torch, self.scheme.float_type))
            weight = weight * scale
        search = "search" in self.methods or "awq" in self.methods
        if factor:
            factor = factor.scaled(scale)
            matrix = gptq(weight, factor, layout, search)
        else:
            # AWQ weighs each column's error by its input; the plain search weighs all alike.
            weighted = importance / scale.square() if "awq" in self.methods else torch.ones(width)
            matrix = round_to(weight, layout, weighted if search else None)
        used = [method for method in self.methods if method != "awq" or fold]
        return Fit(matrix, scale, "+".join(used) or "search")

    def _error(self, fit: Fit, weight: Tensor, exact: Tensor, rounded: Tensor) -> float:
        """On held-out text. For a head, some thousands of its rows stand for the rest."""
        rows = slice(None, None, len(weight) // 32_768 * 8 + 1)
        actual = multiply(rounded / fit.scale, fit.matrix.rows(rows), self.scheme.int8_activations)
        return float((actual - linear(exact, weight[rows].float())).square().sum())
