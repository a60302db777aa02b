"""How close to the original a quantised model must be on the held-out rows."""

import math
from dataclasses import dataclass

from edgeproof.config.gates import Gates
from edgeproof.config.recipe import Recipe
from edgeproof.errors import UnmetLimit
from edgeproof.records.encoding import EMBEDDER

MARGIN = 0.7
"""The search aims this far below a limit, since the gates use other text than calibration does."""


@dataclass(frozen=True)
class Distance:
    """How far a quantised model's logits are from the original's."""

    kl: float
    top1: float
    """The share of positions at which both rank the same token first."""
    tokens: int


@dataclass(frozen=True)
class Goal:
    max_kl: float
    min_top1: float

    @classmethod
    def of(cls, recipe: Recipe, gates: Gates | None = None) -> "Goal":
        """The recipe's own, or the job's `gates` where those are stricter and bits can be added."""
        defaults = recipe.default_gates
        max_kl = recipe.max_kl or defaults.max_kl or 0
        min_top1 = defaults.min_top1 or 0
        if not gates or recipe.bits != 4:
            return cls(max_kl, min_top1)
        limits = [max_kl, gates.max_kl, gates.max_evaluation_kl]
        if gates.max_perplexity_ratio != defaults.max_perplexity_ratio:
            limits.append(math.log(gates.max_perplexity_ratio or math.e))  # It is about the KL.
        strictest = min(limit for limit in limits if limit is not None)
        return cls(strictest, max(min_top1, gates.min_top1 or 0))

    @classmethod
    def of_encoder(cls, kind: str, gates: Gates) -> "Goal":
        """For an embedding model, one less the cosine stands for the KL."""
        distance = 1 - (gates.min_cosine or 0) if kind == EMBEDDER else gates.max_label_kl
        return cls(distance or 0, min_top1=0)

    def allowed_share(self, found: Distance) -> float:
        """The share of the KL found that would be safely within both limits. From 1, it is met."""
        by_kl = MARGIN * self.max_kl / max(found.kl, 1e-12)
        # Top-1 misses, taken two standard errors high, grow about as the square root of KL.
        error = math.sqrt(found.top1 * (1 - found.top1) / found.tokens)
        misses = 1 - found.top1 + 2 * error
        by_top1 = ((1 - self.min_top1) / max(misses, 1e-12)) ** 2
        return min(by_kl, by_top1)


def check_kl(recipe: Recipe, kl: float, size_mb: float) -> None:
    """Refuse a `max_kl` that the closest file, which has these figures, is over."""
    if recipe.max_kl and not kl <= recipe.max_kl:
        allowed = float(f"{kl / MARGIN:.2g}")
        raise UnmetLimit(
            f"max_kl: {recipe.max_kl:g} cannot be met. This recipe's lowest KL is {kl:.2g}, "
            f"at {size_mb:.4g} MB. Allow about {allowed:g}:",
            {"max_kl": allowed},
        )
