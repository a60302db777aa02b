"""Passes through a model that is plain code.

One that must wait before a layer is a greenlet, so nothing is assumed about how a model arranges
its blocks.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from edgeproof.quantize.inventory import Matrix, Unit
from edgeproof.quantize.network import ForwardPass, Kernels, Network
from edgeproof.quantize.store import Weights


class WaitingPass(ForwardPass):
    def __init__(self, network: Network, tokens: Tensor, kernels: Kernels) -> None:
        self.kernels = _WaitingKernels(kernels)
        self.greenlet = greenlet(lambda: network.logits(tokens, self.kernels))
        self.input = torch.empty(0)

    def input_of(self, unit: Unit) -> Tensor:
        if self.kernels.wait_at != unit.first.name:
            self.kernels.wait_at = unit.first.name
            self.input = self.greenlet.switch()
            assert not self.greenlet.dead, f"The model did not call {unit.first.name}."
        return self.input

    def close(self) -> None:
        self.greenlet.throw()


class _WaitingKernels(Kernels):
    """Other kernels, which hand one matrix's input to the parent greenlet before they use it."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels.weights)
        self.kernels = kernels
        self.wait_at: str | None = None

    def lookup(self, table: Matrix, tokens: Tensor) -> Tensor:
        return self.kernels.lookup(table, tokens)

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        if matrix.name == self.wait_at:
            parent = getcurrent().parent
            assert parent is not None
            parent.switch(x)
        return self.kernels.linear(matrix, x)


class CallRecorder(Kernels):
    """The original's kernels, which note what each matrix reads first, and how often it is used."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.first_inputs: dict[Matrix, Tensor] = {}
        self.uses = Counter[Matrix]()

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        self.first_inputs.setdefault(matrix, x)
        self.uses[matrix] += 1
        return super().linear(matrix, x)

    def units(self, matrices: Iterable[Matrix]) -> list[Unit]:
        """These matrices, grouped by what they read."""
        by_input: dict[int, list[Matrix]] = {}
        for matrix in matrices:
            by_input.setdefault(id(self.first_inputs[matrix]), []).append(matrix)
        return [
            Unit(tuple(readers), reused=any(self.uses[matrix] > 1 for matrix in readers))
            for readers in by_input.values()
        ]
