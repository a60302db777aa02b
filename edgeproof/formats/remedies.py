"""Settings that bring a quantised file closer to the original. Each format lists its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edgeproof.config.recipe import ExecutorchRecipe, GgufRecipe, Recipe
from edgeproof.quantize.inventory import Part
from edgeproof.records.manifest import Quantization

FITTING = ("search", "awq", "gptq")
FITTING_TOKENS = 8192
MOST_TOKENS = 65_536
LEAST_STEP = 0.5
MOST_BITS = 8
"""In bits a weight. Each further one about halves the KL."""


@dataclass(frozen=True)
class Shortfall:
    """A file that is too far from the original."""

    recipe: Recipe
    quantization: Quantization
    share: float
    """The share of its KL that may remain."""
    has_room: bool
    """Whether `max_size` lets it grow."""


@dataclass(frozen=True)
class Remedy:
    what: str
    changes: dict[str, Any]
    """Keys of the recipe."""
    share: float
    """The share of the KL that it usually leaves."""


Remedies = tuple[Callable[[Shortfall], Remedy | None], ...]
"""Those that cost least come first. Each gives None where it has nothing to add."""


def fitted_weights(found: Shortfall) -> Remedy | None:
    recipe = found.recipe
    if "gptq" in recipe.methods:
        return None
    changes = {
        "methods": list(dict.fromkeys((*recipe.methods, *FITTING))),
        "calibration_tokens": max(recipe.calibration_tokens or 0, FITTING_TOKENS),
    }
    # At 8 bits, much of the error is in the activations, which no fit removes.
    return Remedy("calibrated weights", changes, 0.4 if recipe.bits == 4 else 0.7)


def rotation(found: Shortfall) -> Remedy | None:
    methods = found.recipe.methods
    if "rotate" in methods:
        return None
    return Remedy("rotation", {"methods": [*methods, "rotate"]}, 0.3)


def whole_head(found: Shortfall) -> Remedy | None:
    """One 8-bit matrix is about as large as the two halves that it replaces."""
    if found.recipe.of(ExecutorchRecipe).head_bits == 8:
        return None
    return Remedy("a wider head", {"head_bits": 8}, 0.9)


def half_head(found: Shortfall) -> Remedy | None:
    recipe = found.recipe.of(GgufRecipe)
    if recipe.head_bits == 16 or found.quantization.half_head or not found.has_room:
        return None
    return Remedy("a wider head", {"head_bits": 16}, 0.5 if recipe.bits == 8 else 0.85)


def more_bits(found: Shortfall) -> Remedy | None:
    recipe = found.recipe
    bits = found.quantization.bits_per_weight
    spare = min(recipe.bits_per_weight or MOST_BITS, MOST_BITS) - bits
    if recipe.bits != 4 or spare < LEAST_STEP / 2 or not found.has_room:
        return None
    step = min(max(-math.log2(found.share), LEAST_STEP), spare)
    sizes = found.quantization.sizes_mb
    size = sum(sizes.values()) + sizes[Part.BLOCKS] * step / bits
    return Remedy("more bits where the error is", {"min_size": float(f"{size:.3g}")}, 2**-step)


def wider_calibration(found: Shortfall) -> Remedy | None:
    """A fit to a user's narrow text moves its error to other text, such as the probes.

    The samples are added to that text: in place of half of it, they cost a task a third more KL.
    """
    recipe = found.recipe
    is_narrow = recipe.calibration and recipe.calibrated and not recipe.own_samples
    if not is_narrow or recipe.budget == "task":
        return None
    more = more_calibration(found)
    changes = {"own_samples": True} | (more.changes if more else {})
    return Remedy("the model's own samples beside your text", changes, 0.7)


def more_calibration(found: Shortfall) -> Remedy | None:
    tokens = 2 * (found.recipe.calibration_tokens or 0)
    if "gptq" not in found.recipe.methods or tokens > MOST_TOKENS:
        return None
    return Remedy("more calibration", {"calibration_tokens": tokens}, 0.9)
