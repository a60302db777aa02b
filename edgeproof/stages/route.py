"""Which route a job takes: the direct writers if the model has a graph, and else the fallback."""

from pathlib import Path

from edgeproof.config.recipe import ExecutorchRecipe, Pt2Recipe, Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.manifest import DIRECT, FALLBACK, Route
from edgeproof.stages.records import TRACE_ERROR


def trace_error_in(folder: Path) -> str | None:
    path = folder / TRACE_ERROR
    return path.read_text(encoding="utf-8") if path.exists() else None


def choose_route(recipe: Recipe, trace_error: str | None) -> Route:
    """The route for a model that has a graph, or that has this reason for having none.

    Raises an InputError if the model needs the fallback, and the recipe cannot take it.
    """
    if not trace_error and recipe.route != FALLBACK:
        return DIRECT
    if not FORMATS[recipe.format].has_fallback:
        others = [name for name, traits in FORMATS.items() if traits.has_fallback]
        fault = f"{recipe.format} has no fallback route. Use a recipe of {' or '.join(others)}."
    elif recipe.route == DIRECT:
        fault = "Remove `route: direct` to let it take the fallback route."
    elif isinstance(recipe, ExecutorchRecipe | Pt2Recipe) and recipe.ring_cache:
        fault = "The fallback route keeps no ring. Remove `ring_cache`."
    else:
        return FALLBACK
    raise InputError(f"{trace_error or 'route:'} {fault}")
