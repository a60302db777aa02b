"""Each format is a module that writes its artifact and opens it as a Runner."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from edgeproof.checkpoint.files import read_json
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.records.manifest import MANIFEST, read_manifest

if TYPE_CHECKING:
    from edgeproof.checkpoint.tokenizer import Tokenizer
    from edgeproof.checks.runner import Runner
    from edgeproof.graph.nodes import Graph
    from edgeproof.quantize.layout import Scheme
    from edgeproof.quantize.store import Weights
    from edgeproof.records.evidence import Evidence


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
    def accept(self, graph: "Graph", recipe: Recipe) -> None:
        """Raise an InputError if the runtime cannot take this model's shapes."""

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
    library: str
    """What the Hub calls the library that loads it."""
    needs: tuple[str, ...] = ()
    """The packages that write and run it. Their versions are part of its stages' keys."""


FORMATS = {
    "executorch": Registration(
        "executorch", "*.pte", "executorch", ("executorch", "pytorch-tokenizers")
    ),
    "pt2": Registration("pt2", "*.pt2", "pytorch"),
    "onnx": Registration("onnx", "**/*.onnx", "transformers.js", ("onnx", "onnxruntime")),
    "awq": Registration("awq", "model*.safetensors", "transformers", ("compressed-tensors",)),
    "awq-gemm": Registration("awq", "model*.safetensors", "transformers", ("gptqmodel",)),
}


def check_installed(name: str) -> None:
    for package in FORMATS[name].needs:
        if find_spec(package.replace("-", "_")) is None:
            raise InputError(
                f"The {name} format needs {package}. Install edgeproof's [{name}] extra."
            )


def get(name: str) -> Format:
    return cast(Format, import_module(f"{__name__}.{FORMATS[name].package}.format"))


def model_files(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(FORMATS[name].pattern))


def _weight_files(path: Path, name: str) -> list[Path]:
    """A model file with its shards or external data; for a folder, those of its one model."""
    file = model_files(path, name)[0] if path.is_dir() else path
    if name.startswith("awq"):
        return model_files(file.parent, name)
    if name != "onnx":
        return [file]
    return sorted(each for each in file.parent.iterdir() if each.name.startswith(file.name))


def model_bytes(path: Path, name: str) -> int:
    return sum(each.stat().st_size for each in _weight_files(path, name))


def files_read(file: Path, folder: Path, name: str) -> list[Path]:
    """Everything that a runtime may read when it is given this model."""
    sidecars = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    return _weight_files(file, name) + [
        folder / each for each in sidecars if (folder / each).is_file()
    ]


def locate(path: Path) -> tuple[str, Path, Path]:
    """The format, model file and folder of an artifact that is given as either."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    path = path.absolute()
    for name, registration in FORMATS.items():
        is_file = path.is_file() and path.suffix.lower() == Path(registration.pattern).suffix
        if files := [path] if is_file else model_files(path, name):
            break
    else:
        raise InputError(f"{path} is not a .pte, .pt2, .onnx or AWQ model, nor a folder with one.")
    folder = files[0].parent
    if name == "awq":
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        method = (config.get("quantization_config") or {}).get("quant_method")
        if method is None:
            raise InputError(f"{path} is an unquantised checkpoint. Run `edgeproof convert` on it.")
        return "awq-gemm" if method == "awq" else name, files[0], folder
    if len(files) > 1 and (path / MANIFEST).is_file():  # It is that of the default dtype.
        listed = read_manifest(path).files
        files = [file for file in files if file.relative_to(path).as_posix() in listed] or files
    if len(files) > 1:
        names = ", ".join(str(file.relative_to(path)) for file in files)
        raise InputError(f"{path} holds several models ({names}). Give the path of one.")
    return name, files[0], folder.parent if name == "onnx" and folder.name == "onnx" else folder
