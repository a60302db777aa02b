"""The fallback route, for models that have no graph."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from torch import Tensor

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import Recipe
from edgeproof.formats import FORMATS
from edgeproof.formats.interface import About
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import Quantization


@dataclass(frozen=True)
class FallbackExport:
    """All that a format is given of a model that has no graph."""

    name: str
    """The job's."""
    model: Any
    """The source in transformers, computing in fp32. Each call gets its own, and may change it."""
    weights: Weights
    tokenizer: Tokenizer
    recipe: Recipe
    context: int
    about: About = field(default_factory=About)


class FallbackRoute(Protocol):
    def accept(self, source: FallbackExport) -> None:
        """Raise an InputError that names the layer, if it cannot be written."""

    def quantize(self, source: FallbackExport, rows: Tensor | None) -> Quantization | None:
        """Fill `source.weights` with integers, unless `write` does its own rounding."""

    def write(self, source: FallbackExport, folder: Path) -> None:
        """Add the model to a folder that holds the source's config and tokenizer files."""


def fallback_route(format_name: str) -> FallbackRoute:
    package = FORMATS[format_name].package
    return cast(FallbackRoute, import_module(f"edgeproof.formats.{package}.fallback"))
