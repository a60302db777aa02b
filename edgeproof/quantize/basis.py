"""The change of a unit's input that makes its weights easiest to round: scales, and a rotation."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.graph.nodes import Graph
from edgeproof.quantize.awq import Fold, find_fold, search_scale
from edgeproof.quantize.gptq import Factor, damp
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.rotation import balance, rotate
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import Unit

REACH, TIED_REACH = 3.5, 1.5
"""The largest log of a scale. A tied table's rounding error is divided by it, in the embedding."""
ROTATED_DAMPING = 0.03


@dataclass(frozen=True)
class Basis:
    scale: Tensor
    """What the input is divided by."""
    rotated: bool = False
    fold: Fold | None = None
    """Where the division goes, unless the runtime makes it as it rotates."""

    def inputs(self, x: Tensor) -> Tensor:
        return rotate(x / self.scale) if self.rotated else x / self.scale

    def weights(self, weight: Tensor) -> Tensor:
        if self.rotated:
            return rotate(weight * self.scale)
        return weight * self.scale if self.fold else weight

    def energy(self, energy: Tensor) -> Tensor:
        """Each column's mean square. A rotation leaves them about equal."""
        scaled = energy / self.scale.square()
        return scaled.mean().expand_as(scaled) if self.rotated else scaled


@dataclass(frozen=True)
class Bases:
    graph: Graph
    weights: Weights
    scheme: Scheme
    methods: Collection[str]
    kept: Collection[str]
    """The matrices that must not change."""

    def choose(
        self, unit: Unit, weight: Tensor, moments: Tensor, sample: Tensor, layout: Layout
    ) -> tuple[Basis, Factor | None]:
        """`moments` is the Hessian, which is overwritten and factored, or else its diagonal."""
        is_head, hessian = self.graph.head in unit.layers, moments.dim() == 2
        energy = moments.diagonal() if hessian else moments
        if self.scheme.rotated_head if is_head else self.scheme.rotated:
            reach = TIED_REACH if is_head and self.graph.tied else REACH
            basis = Basis(balance(weight, energy, reach), rotated=True)
            if not hessian:
                return basis, None
            moments = basis.inputs(basis.inputs(damp(moments)).T.contiguous())
            return basis, Factor.of(moments, ROTATED_DAMPING)

        factor = Factor.of(moments) if hessian else None
        fold = find_fold(self.graph, unit) if "awq" in self.methods and not is_head else None
        if not fold or fold.into.name in self.kept:
            return Basis(torch.ones(unit.width)), factor
        by_token = self.scheme.int8_activations and not self.scheme.activation_group
        importance = factor.importance if factor else energy
        scale = search_scale(weight, importance, sample if by_token else None, fold, layout)
        scale = fold.realised(scale, self.weights, getattr(torch, self.scheme.float_type))
        return Basis(scale, fold=fold), factor and factor.scaled(scale)
