"""After rounding, tune scales and norms so that the logits come closer to the original's."""

import time
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.nodes import Graph, Linear, Norm
from edgeproof.process.count import OnCount
from edgeproof.quantize.allocation import Choice
from edgeproof.quantize.backward import frozen, scaled
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import storable
from edgeproof.quantize.simulate import Simulation, logits_from
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import Unit, shared_weights

RATE = 1e-3
"""At 4 bits, as a share of each number. Every further bit halves the error, and so the rate."""
EPOCHS, BATCH = 1, 2


class Tuner(Simulation):
    """The quantised model, with a factor near 1 on each number that is tuned.

    Activations are not rounded, which would only add noise. The head stays as it is, since it may
    be the embedding too.
    """

    def __init__(
        self, graph: Graph, weights: Weights, scheme: Scheme, units: Collection[Unit]
    ) -> None:
        super().__init__(graph, weights, scheme)
        self.weight, self.units, shared = self._float, units, shared_weights(graph)
        self.matrices = {x.name: found for x in graph.linears if (found := weights.matrix(x.name))}
        self.gains = {name: weights.gain(name) for name in self.matrices}
        self.offsets = {
            node.weight: node.offset
            for node in graph.nodes
            if isinstance(node, Norm) and node.weight and node.weight not in shared
        }
        self.factors = {name: torch.ones(weights.tensor(name).shape) for name in self.offsets}
        for unit in units:
            for layer in unit.layers:
                matrix = self.matrices[layer.name]
                rows, groups = matrix.scales.shape
                self.factors[layer.name] = torch.ones(rows, groups if matrix.bits < 8 else 1)
            if self.gains[unit.layers[0].name] is not None:
                self.factors[f"{unit.source}.gain"] = torch.ones(unit.width)
        self.turned: tuple[Tensor, Tensor] | None = None

    def linear(self, node: Linear, x: Tensor) -> Tensor:
        # What a head of two stages gives for the tokens that matter is nearly exact.
        if node.name not in self.matrices or (node is self.head and self.scheme.head):
            return frozen(x, self.weight(node.weight))
        if (gain := self._gain(node)) is not None:
            if not self.turned or self.turned[0] is not x:
                self.turned = (x, rotate(x * gain))
            x = self.turned[1]
        matrix, factor = self.matrices[node.name], self.factors.get(node.name)
        if factor is not None and factor.shape[1] > 1:
            return scaled(x, matrix.scales.float() * factor, matrix)
        y = scaled(x, matrix.scales.float(), matrix)
        return y if factor is None else y * factor[:, 0]

    def store(self, into: Weights, choice: Choice) -> None:
        dtype = getattr(torch, self.scheme.float_type)
        for name in self.offsets:
            into.put_tensor(name, self._float(name).to(dtype).float())
        for layer in (layer for unit in self.units for layer in unit.layers):
            matrix = self.matrices[layer.name]
            scales = storable(matrix.scales.float() * self.factors[layer.name], choice[layer.name])
            into.put_matrix(layer.name, replace(matrix, scales=scales))
            if (gain := self._gain(layer)) is not None:
                into.put_gain(layer.name, gain)

    def _float(self, name: str) -> Tensor:
        if name not in self.offsets:
            return self.weights.tensor(name)
        offset = self.offsets[name]
        return (self.weights.tensor(name).float() + offset) * self.factors[name] - offset

    def _gain(self, node: Linear) -> Tensor | None:
        gain = self.gains[node.name]
        return None if gain is None else gain * self.factors.get(f"{node.inputs[0]}.gain", 1)

    def planned_steps(self, rows: Tensor) -> int:
        return EPOCHS * len(rows.split(BATCH))

    def train(self, rows: Tensor, targets: Tensor, seconds: float, count: OnCount) -> int:
        """`targets` are what the original's head reads. Returns the steps that were made."""
        original, deadline = Evaluator(self.graph, self.weights.source), time.monotonic() + seconds
        bits = min(self.matrices[x.name].bits for unit in self.units for x in unit.layers)
        factors = [factor.requires_grad_() for factor in self.factors.values()]
        optimizer = torch.optim.Adam(factors, betas=(0.8, 0.98), eps=1e-12, foreach=True)
        batches, done = EPOCHS * list(zip(rows.split(BATCH), targets.split(BATCH), strict=True)), 0
        for batch, target in batches:
            count(done, len(batches))
            if time.monotonic() > deadline:
                break
            rate = RATE * 2.0 ** (4 - bits) * min((done + 1) / 3, 1 - done / len(batches))
            optimizer.param_groups[0]["lr"] = rate
            wanted = logits_from(original, target).softmax(-1)
            with torch.enable_grad():
                logits = self.run(batch)
            logits.backward(wanted.sub_(logits.softmax(-1)).div_(-batch.numel()))  # The KL's.
            del logits, wanted
            optimizer.step()
            optimizer.zero_grad()
            done += 1
        return done
