"""How far a file is from passing, and which remedies to try next."""

import math
from collections.abc import Iterable

from edgeproof.checks.verdict import is_closeness
from edgeproof.config import document
from edgeproof.config.recipe import Recipe
from edgeproof.formats import FORMATS
from edgeproof.formats.remedies import Remedy, Shortfall
from edgeproof.records.manifest import Check, Manifest

MARGIN = 0.8
"""A remedy aims this far below what would just pass, since its gain is only a guess."""
LEAST_SHARE = 0.02
"""A file that must lose more of its KL than this has another fault than rounding."""
UNKNOWN_SHARE = 0.5
"""For a check whose figure does not tell how far the KL must fall."""
AGREEMENTS = ("min_top1", "min_label_agreement", "min_rank_agreement", "min_neighbour_overlap")
FULL = 0.95
"""A file that takes this much of `max_size` has no room to grow."""


def failures(checks: Iterable[Check]) -> list[Check]:
    return [check for check in checks if check.status == "failed"]


def can_be_mended(manifest: Manifest) -> bool:
    """Whether all that failed is what a file closer to the original could pass."""
    failed = failures(manifest.checks)
    original = manifest.metrics.get("task_score_original") or 0
    beyond_original = (c.key == "min_task_score" and (c.limit or 0) > original for c in failed)
    return bool(failed) and all(map(is_closeness, failed)) and not any(beyond_original)


def allowed_share(check: Check) -> float:
    """About what share of the file's KL would just pass this check. From 1, it passes."""
    value = check.value
    limit = check.limit
    passed = check.status != "failed"
    if value is None or limit is None or not is_closeness(check):
        return math.inf if passed else UNKNOWN_SHARE
    if check.key in ("max_kl", "max_evaluation_kl", "max_label_kl", "max_worst_label_kl"):
        return _ratio(limit, value)
    if check.key in ("min_cosine", "min_worst_cosine"):
        return _ratio(1 - limit, 1 - value)
    if check.key in AGREEMENTS:  # Misses grow about as the square root of KL.
        return _ratio(1 - limit, 1 - value) ** 2
    if check.key == "max_perplexity_ratio":
        return _ratio(math.log(limit), math.log(max(value, 1)))
    return math.inf if passed else UNKNOWN_SHARE


def _ratio(allowed: float, found: float) -> float:
    return allowed / found if found > 0 else math.inf


def next_remedy(
    recipe: Recipe, manifest: Manifest, share: float, spent: list[dict[str, object]]
) -> Remedy | None:
    """The format's first remedies that together should leave `share` of the KL, as one.

    None if it has none, or if all of them could not do that even with twice their usual gain.
    `spent` has the changes that were made to this recipe already, and did not help.
    """
    if not manifest.quantization or share < LEAST_SHARE:
        return None
    download = manifest.metrics.get("download_mb") or manifest.metrics.get("size_mb") or 0
    has_room = not recipe.max_size or download < FULL * recipe.max_size
    chosen: list[Remedy] = []
    left = 1.0
    for offer in FORMATS[recipe.format].remedies:
        remedy = offer(Shortfall(recipe, manifest.quantization, MARGIN * share / left, has_room))
        if not remedy or any(remedy.changes.items() <= each.items() for each in spent):
            continue
        chosen.append(remedy)
        recipe = changed(recipe, remedy.changes)
        left *= remedy.share
        if left <= MARGIN * share * (1 + 1e-9):
            break
    if not chosen or left**2 > share:
        return None
    changes = {key: value for each in chosen for key, value in each.changes.items()}
    return Remedy(", ".join(each.what for each in chosen), changes, left)


def changed(recipe: Recipe, changes: dict[str, object]) -> Recipe:
    return document.validate(Recipe, recipe.model_dump() | changes)
