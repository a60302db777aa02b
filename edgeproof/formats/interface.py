"""What each format's `format.py` does, and what it is given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.runner import Runner
from edgeproof.config.recipe import Recipe
from edgeproof.config.rows import RowFile
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.store import Weights
from edgeproof.records.evidence import Evidence


@dataclass(frozen=True)
class About:
    """What is known of a model beside its weights, for a format whose files carry it."""

    credits: dict[str, Any] = field(default_factory=dict)
    """Its licence and origin, as keys of a card."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Those that its task offers."""


@dataclass(frozen=True)
class Export:
    """All that a format needs to write an artifact."""

    graph: Graph
    weights: Weights
    model: Any
    """The source in transformers, computing in fp32."""
    tokenizer: Tokenizer
    recipe: Recipe
    context: int
    name: str = "model"
    """The job's, for a format whose files carry it."""
    about: About = field(default_factory=About)


@dataclass(frozen=True)
class Subject:
    """An artifact under test, with what its runtime's checks may compare it with."""

    file: Path
    context: int
    tokenizer: Tokenizer
    """The source's."""
    model: Any
    """The source in transformers, computing in fp32."""
    tools: Path
    """A folder in the workspace for whatever the checks install."""
    task: RowFile | None = None


class Format(Protocol):
    def accept(self, graph: Graph, tokenizer: Tokenizer, recipe: Recipe) -> None:
        """Raise an InputError if the runtime cannot take this model. It runs before quantising."""

    def scheme(self, recipe: Recipe) -> Scheme:
        """The layouts that the quantiser may use for a 4-bit or 8-bit recipe."""

    def write(self, export: Export, folder: Path) -> None:
        """Add the model to a folder that holds the source's config and tokenizer files."""

    def load(self, file: Path, context: int) -> Runner:
        """Open an artifact in its runtime. `context` is for files that do not declare one."""

    def check_runtime(self, subject: Subject) -> Evidence:
        """Run the artifact as its users will."""
