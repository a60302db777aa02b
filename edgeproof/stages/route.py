"""Which route a job takes: the direct writers if the model has a graph, and else the second."""

from pathlib import Path

from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.manifest import Route

OBSTACLE = "obstacle.txt"
"""What the export stage writes in place of a graph: why the model has none."""


def obstacle_in(folder: Path) -> str | None:
    path = folder / OBSTACLE
    return path.read_text(encoding="utf-8") if path.exists() else None


def choose_route(recipe: Recipe, obstacle: str | None) -> Route:
    if not obstacle and recipe.route != "second":
        return "direct"
    served = [name for name, traits in FORMATS.items() if traits.has_fallback]
    if recipe.format not in served:
        fault = f"{recipe.format} has no second route. Use a recipe of {' or '.join(served)}."
    elif recipe.route == "direct":
        fault = "Remove `route: direct` to let it take the second route."
    elif recipe.ring_cache:
        fault = "The second route keeps no ring. Remove `ring_cache`."
    else:
        return "second"
    raise InputError(f"{obstacle or 'route:'} {fault}")
