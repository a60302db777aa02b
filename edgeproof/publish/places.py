"""Where in a target an artifact goes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeproof.config.target import Target, fields_in
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS

ALONE = "model"


def variant_of(recipe: Mapping[str, Any]) -> str | None:
    return FORMATS[recipe["format"]].variant(recipe)


def slot_of(recipe: Mapping[str, Any]) -> str:
    """A place holds one artifact for each variant, or one alone if its format has none."""
    return variant_of(recipe) or ALONE


def place_of(target: Target, model: str, recipe: Mapping[str, Any]) -> str:
    fields = fields_in(target.to)
    shared = variant_of(recipe) is not None
    on_hub = target.to.startswith("hf://")
    parts = [target.to.format(model=model, recipe=recipe["name"]).rstrip("/")]
    if on_hub and len(normalized(parts[0]).split("/")) < 4:
        raise InputError(f"{target.to} names no repo. Use hf://owner/repo.")
    if "model" not in fields and not on_hub:
        parts.append(model)
    if "recipe" not in fields and not (on_hub and shared):
        parts.append(recipe["format" if shared else "name"])
    return normalized("/".join(parts))


def normalized(location: str) -> str:
    """One spelling for each place."""
    scheme, separator, rest = location.partition("://")
    if not separator:
        return str(Path(location).resolve())
    return f"{scheme}://{'/'.join(filter(None, rest.split('/')))}"
