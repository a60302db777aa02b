"""Each format is a module that writes its artifact and opens it as a Runner."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError

if TYPE_CHECKING:
    from edgeproof.checkpoint.tokenizer import Tokenizer
    from edgeproof.checks.runner import Runner
    from edgeproof.evidence import Evidence
    from edgeproof.graph.nodes import Graph
    from edgeproof.quantize.layout import Scheme
    from edgeproof.quantize.store import Weights


@dataclass(frozen=True)
class Export:
    """All that a format needs to write an artifact."""

    graph: "Graph"
    weights: "Weights"
    model: Any
    """The source in transformers, computing in fp32."""
    tokenizer: "Tokenizer"
    recipe: Recipe
    context: int


@dataclass(frozen=True)
class Subject:
    """An artifact under test, with what its runtime's checks may compare it with."""

    file: Path
    """The model file, or the folder of a checkpoint."""
    context: int
    tokenizer: "Tokenizer"
    """The source's."""
    model: Any
    """The source in transformers, computing in fp32."""
    tools: Path
    """A folder in the workspace for whatever the checks install."""


class Format(Protocol):
    def scheme(self, recipe: Recipe) -> "Scheme":
        """The layouts that the quantiser may use for a 4-bit or 8-bit recipe."""

    def write(self, export: Export, folder: Path) -> None:
        """Add the model to a folder that holds the source's config and tokenizer files."""

    def load(self, file: Path, context: int) -> "Runner":
        """Open an artifact in its runtime. `context` is for files that do not declare one."""

    def check_runtime(self, subject: Subject) -> "Evidence":
        """Run the artifact as its users will."""


@dataclass(frozen=True)
class Registration:
    package: str
    pattern: str
    """How its model files are found in a folder."""
    needs: tuple[str, ...] = ()
    """Modules that come with the extra named for the format."""


FORMATS = {
    "executorch": Registration("executorch", "*.pte"),
    "pt2": Registration("pt2", "*.pt2"),
    "onnx": Registration("onnx", "**/*.onnx", ("onnx", "onnxruntime")),
    "awq": Registration("awq", "model*.safetensors", ("compressed_tensors",)),
    "awq-gemm": Registration("awq", "model*.safetensors", ("gptqmodel",)),
}


def check_installed(name: str) -> None:
    for module in FORMATS[name].needs:
        if find_spec(module) is None:
            raise InputError(
                f"The {name} format needs {module}. Install edgeproof's [{name}] extra."
            )


def get(name: str) -> Format:
    return cast(Format, import_module(f"{__name__}.{FORMATS[name].package}.format"))
