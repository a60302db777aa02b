"""Build a pipeline from the options that `convert`, `plan` and `sweep` share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from ruamel.yaml import YAML, YAMLError

from edgeproof.config import document
from edgeproof.config.pipeline import DEFAULT_RECIPE, Model, Pipeline
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.text.locations import Location, typed

Models = Location | Sequence[Location]
Recipes = Location | dict[str, Any] | Sequence[Location | dict[str, Any]]
Assignments = dict[str, Any] | str | Sequence[str]
"""Keys with their values, as a dict or as KEY=VALUE."""

RECIPE_OPTIONS = (
    "budget",
    "max_kl",
    "max_size",
    "vocabulary",
    "languages",
    "calibration",
)
"""The keys of a recipe that have options of their own."""
MODEL_OPTIONS = ("name", "base")
TEXT_KEYS = ("name", "description", "calibration", "languages", "methods", "gates")
"""Their values are taken as they are typed. The others' are read as in a YAML file."""


class Options(TypedDict, total=False):
    """One that is None is not set."""

    context: int | None
    to: Location | Sequence[Location]
    budget: str | None
    max_kl: float | None
    max_size: float | None
    calibration: Location | None
    vocabulary: int | str | None
    languages: str | Sequence[str] | None
    settings: Assignments | None
    attempts: int | None
    evaluation: Location | None
    name: str | None
    task: Location | None
    scoring: Any
    prompt_column: str | Sequence[str]
    answer_column: str | None
    gates: Assignments | None
    base: Location | None
    chat_template_kwargs: dict[str, Any] | str | None
    device: str | None


def pipeline_of(
    models: Models, recipes: Recipes = DEFAULT_RECIPE, **options: Unpack[Options]
) -> Pipeline:
    """The pipeline of each model with each recipe, with these options applied to all."""
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    for key in given.keys() - Options.__annotations__.keys():
        raise TypeError(f"there is no option called {key}")
    recipe_keys = _settings(given.pop("settings", {}))
    recipe_keys |= {key: given.pop(key) for key in RECIPE_OPTIONS if key in given}
    model_keys = {key: given.pop(key) for key in MODEL_OPTIONS if key in given}
    if model_keys.get("base"):
        model_keys["base"] = typed(model_keys["base"])
    given["targets"] = given.pop("to", ())

    pipeline = document.validate(Pipeline, given | {"models": models, "recipes": recipes})
    named = [
        document.validate(Model, model_keys | {"model": each.model}) for each in pipeline.models
    ]
    chosen = pipeline.recipes or (Recipe.model_validate(DEFAULT_RECIPE),)
    return pipeline.but(models=tuple(named), recipes=with_keys(chosen, recipe_keys))


def with_keys(recipes: Sequence[Recipe], keys: Mapping[str, Any]) -> tuple[Recipe, ...]:
    """The recipes, each with the keys that it takes. If none takes a key, the first says why."""
    untaken = {key for key in keys if not any(_takes(recipe, key, keys) for recipe in recipes)}
    changed = []
    for recipe in recipes:
        own = {key: keys[key] for key in keys if key in untaken or _takes(recipe, key, keys)}
        changed.append(_changed(recipe, own))
    return tuple(changed)


def _takes(recipe: Recipe, key: str, keys: Mapping[str, Any]) -> bool:
    """Whether a key would do something in the recipe, once it has the others."""
    deciding = (keys.keys() & {"methods", "vocabulary", "max_size"}) - recipe.idle_keys().keys()
    recipe = recipe.but(**{name: keys[name] for name in deciding})
    if key == "languages":
        return bool(recipe.vocabulary)
    return key in type(recipe).model_fields and key not in recipe.idle_keys()


def _changed(recipe: Recipe, keys: Mapping[str, Any]) -> Recipe:
    if not keys:
        return recipe
    kept = recipe.model_dump()
    if keys.get("methods") == [] and not recipe.mixes_bits:
        del kept["calibration_tokens"]
    return document.validate(Recipe, kept | dict(keys))


def _settings(given: Assignments) -> dict[str, Any]:
    """Keys of a recipe, with their values as a recipe's file would give them."""
    texts = [given] if isinstance(given, str) else given
    keys = dict(texts) if isinstance(texts, dict) else dict(map(_assignment, texts))
    if "base" in keys:
        raise InputError("base: it cannot be set here. Give that recipe's name as the recipe.")
    if keys.get("methods") is not None:
        words = re.findall(r"[^\s,\[\]()'\"]+", str(keys["methods"]))
        keys["methods"] = [word for word in words if word.lower() != "none"]
    return keys


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    key = key.strip().lower().replace("-", "_")
    fault = InputError(f"set: give KEY=VALUE, such as head_bits=8, not {text.strip()!r}.")
    if not key or not equals:
        raise fault
    if key in TEXT_KEYS:
        return key, value.strip()
    if len(value) > 100:  # No other key takes more than a number or a word.
        raise fault
    try:
        return key, YAML(typ="safe").load(value)
    except (YAMLError, ValueError):
        raise fault from None
