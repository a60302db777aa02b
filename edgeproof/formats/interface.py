"""What each format's `format.py` does, and what it is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedModel

from edgeproof.checkpoint.load import window_of
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.runner import Runner
from edgeproof.config.recipe import Recipe
from edgeproof.config.rows import RowFile
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.graph_network import GraphNetwork
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.network import Network
from edgeproof.quantize.store import Weights
from edgeproof.records.evidence import Evidence
from edgeproof.records.manifest import DIRECT, FALLBACK, Route


@dataclass(frozen=True)
class About:
    """What is known of a model beside its weights, for a format whose files carry it."""

    credits: dict[str, Any] = field(default_factory=dict)
    """Its licence and origin, as keys of a card."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Those that its task offers."""


@dataclass(frozen=True)
class Export:
    """All that a format is given of a model, on either route."""

    traced: Graph | None
    """Its graph, or None on the fallback route."""
    weights: Weights
    model: PreTrainedModel
    """The source, computing in fp32. The fallback route changes it, so each stage has its own."""
    tokenizer: Tokenizer
    recipe: Recipe
    context: int
    name: str = "model"
    """The job's, for a format whose files carry it."""
    about: About = field(default_factory=About)

    @property
    def is_direct(self) -> bool:
        return self.traced is not None

    @property
    def graph(self) -> Graph:
        """For code that serves the direct route alone."""
        assert self.traced is not None
        return self.traced

    @property
    def window(self) -> int | None:
        """The smallest sliding window that the context goes past, if there is one."""
        if self.is_direct:
            return min(self.graph.windows(self.context), default=None)
        return window_of(self.model.config, self.context)

    @property
    def scheme(self) -> Scheme:
        route: Route = DIRECT if self.is_direct else FALLBACK
        traits = FORMATS[self.recipe.format]
        scheme = traits.scheme(self.recipe, route)
        if not self.recipe.max_size:
            return scheme
        return scheme.but(side_bytes=traits.room_beside(self.tokenizer.path.parent))


@dataclass(frozen=True)
class Subject:
    """An artifact under test, with what its runtime's checks may compare it with."""

    file: Path
    context: int
    tokenizer: Tokenizer
    """The source's."""
    model: PreTrainedModel
    """The source in transformers, computing in fp32."""
    tools: Path
    """A folder in the workspace for whatever the checks install."""
    task: RowFile | None = None


class Format(Protocol):
    """It is given a model without a graph only if its traits say that it `has_fallback`."""

    def accept(self, export: Export) -> None:
        """Raise an InputError if the runtime cannot take this model. It runs before quantising."""

    def network(self, export: Export) -> Network:
        """What the quantiser works on, for a 4-bit or 8-bit recipe."""

    def write(self, export: Export, folder: Path) -> list[str]:
        """Add the model to a folder with the source's config and tokenizer. Returns warnings."""

    def load(self, file: Path, context: int) -> Runner:
        """Open an artifact in its runtime. `context` is for files that do not declare one."""

    def load_tokenizer(self, file: Path) -> Tokenizer:
        """The tokenizer and template that an app would use with this model file."""

    def check_runtime(self, subject: Subject) -> Evidence:
        """Run the artifact as its users will."""


def graph_network(export: Export) -> Network:
    """Every format's `network` on the direct route."""
    return GraphNetwork(export.graph, export.weights, export.scheme)


def tokenizer_beside(file: Path, folder: Path | None = None) -> Tokenizer:
    """The `load_tokenizer` of a format whose model file has none. `folder` has its config."""
    folder = folder or file.parent
    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder} has no tokenizer.json. Copy the model's beside {file.name}.")
    return Tokenizer(folder)
