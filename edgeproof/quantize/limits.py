"""A recipe's limits on size and KL, as every quantiser holds to them."""

import math

from edgeproof.config.gates import BUDGETS
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError

MARGIN = 0.7
"""A search aims this far below a limit, since the gates use other text than calibration does."""


def check_room(recipe: Recipe, bits_per_weight: float, sizes_mb: dict[str, float]) -> None:
    """Refuse limits that the smallest file, which has these figures, is over."""
    if recipe.bits_per_weight and recipe.bits_per_weight < round(bits_per_weight, 6):
        least = math.ceil(round(100 * bits_per_weight, 4)) / 100
        raise InputError(
            f"bits_per_weight: {recipe.bits_per_weight:g} cannot be met. With the fewest bits "
            f"in every layer, scales bring it to {least:g}."
        )
    if recipe.max_size and recipe.max_size < (smallest := sum(sizes_mb.values())):
        parts = ", ".join(f"{name} {size:.3g}" for name, size in sizes_mb.items())
        raise InputError(
            f"max_size: {recipe.max_size:g} MB cannot be met. With the fewest bits in every "
            f"layer the model takes {smallest * 1.001:.4g} MB ({parts})."
        )


def check_kl(recipe: Recipe, kl: float | None, sizes_mb: dict[str, float]) -> None:
    """Refuse a limit that the closest file, which has these figures, is over."""
    if recipe.max_kl and kl is not None and not kl <= recipe.max_kl:
        raise InputError(
            f"max_kl: {recipe.max_kl:g} cannot be met. This recipe's lowest KL is {kl:.2g}, "
            f"at {sum(sizes_mb.values()):.4g} MB. Allow about {kl / MARGIN:.2g}, or use more bits."
        )


def allowed_share(recipe: Recipe, kl: float, top1: float, tokens: int) -> float:
    """The share of a held-out KL that would be safely within the limits on KL and top-1."""
    gates = BUDGETS[recipe.budget]
    aim, allowed_misses = MARGIN * (recipe.max_kl or gates.max_kl or 0), 1 - (gates.min_top1 or 0)
    # Top-1 misses, taken two standard errors high, grow about as the square root of KL.
    misses = 1 - top1 + 2 * math.sqrt(top1 * (1 - top1) / tokens)
    return min(aim / max(kl, 1e-12), (allowed_misses / max(misses, 1e-12)) ** 2)
