"""The change of a unit's input that makes its weights easiest to round: scales, and a rotation."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.quantize.awq import Fold, search_scale
from edgeproof.quantize.gptq import ExpertFactors, Factor, damp
from edgeproof.quantize.inventory import Part, Unit
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.network import Network
from edgeproof.quantize.rotation import balance, rotate

MAX_LOG_SCALE = 3.5
MAX_TIED_LOG_SCALE = 1.5
"""Lower, since the embedding divides a tied table's rounding error by the scale."""
ROTATED_DAMPING = 0.03


@dataclass(frozen=True)
class Basis:
    scale: Tensor
    """[width]: what the input is divided by."""
    rotated: bool = False
    fold: Fold | None = None
    """Where the division goes, unless the runtime makes it as it rotates."""

    @classmethod
    def unchanged(cls, width: int) -> "Basis":
        return cls(torch.ones(width))

    def inputs(self, x: Tensor) -> Tensor:
        """`x` in this basis, [..., width]."""
        return rotate(x / self.scale) if self.rotated else x / self.scale

    def weights(self, weight: Tensor) -> Tensor:
        """The weights that give the same product from `inputs`, [rows, width]."""
        if self.rotated:
            return rotate(weight * self.scale)
        return weight * self.scale if self.fold else weight

    def energy(self, energy: Tensor) -> Tensor:
        """Each column's mean square in this basis, [width]. A rotation leaves them about equal."""
        scaled = energy / self.scale.square()
        return scaled.mean().expand_as(scaled) if self.rotated else scaled


@dataclass(frozen=True)
class BasisSearch:
    network: Network
    methods: Collection[str]
    kept: Collection[str]
    """The matrices that must not change."""

    def choose(
        self, unit: Unit, weight: Tensor, moments: Tensor, sample: Tensor, layout: Layout
    ) -> tuple[Basis, Factor | ExpertFactors | None]:
        """The unit's basis and, given a Hessian, GPTQ's factor of it in that basis.

        `moments` are the inputs' mean squares, [width], or their Hessian, [width, width], which
        is overwritten, or one Hessian for each expert. `sample` is some inputs, [tokens, width].
        """
        scheme = self.network.scheme
        if unit.first.experts > 1:  # A token reaches few experts, so the others' scales are noise.
            factors = ExpertFactors.of(moments) if moments.dim() == 3 else None
            return Basis.unchanged(unit.width), factors
        rotated = scheme.rotated_head if unit.first.is_head else scheme.rotated
        if rotated:
            return _rotated(unit, weight, moments)

        factor = Factor.of(moments) if moments.dim() == 2 else None
        fold = self._fold_for(unit)
        if not fold:
            return Basis.unchanged(unit.width), factor
        rounds_whole_tokens = scheme.int8_activations and not scheme.activation_group
        inputs = sample if rounds_whole_tokens else None
        scale = search_scale(weight, factor.importance if factor else moments, inputs, fold, layout)
        scale = fold.realised(scale, self.network.weights, getattr(torch, scheme.float_type))
        return Basis(scale, fold=fold), factor.scaled(scale) if factor else None

    def _fold_for(self, unit: Unit) -> Fold | None:
        if "awq" not in self.methods or unit.first.is_head:
            return None
        fold = self.network.fold_for(unit)
        return fold if fold and fold.into.name not in self.kept else None


def _rotated(unit: Unit, weight: Tensor, moments: Tensor) -> tuple[Basis, Factor | None]:
    has_hessian = moments.dim() == 2
    energy = moments.diagonal() if has_hessian else moments
    max_log = MAX_TIED_LOG_SCALE if unit.first.part == Part.TIED else MAX_LOG_SCALE
    basis = Basis(balance(weight, energy, max_log), rotated=True)
    if not has_hessian:
        return basis, None
    hessian = basis.inputs(basis.inputs(damp(moments)).T.contiguous())
    return basis, Factor.of(hessian, ROTATED_DAMPING)
