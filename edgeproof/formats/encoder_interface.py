"""What each format's `encoder/format.py` does, and what it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.reader import Reader
from edgeproof.config.recipe import Recipe
from edgeproof.encoders.forward import Program
from edgeproof.encoders.network import EncoderNetwork
from edgeproof.encoders.outputs import FileRunner
from edgeproof.encoders.reference import Reference
from edgeproof.quantize.rounding import Quantized
from edgeproof.records.encoding import ENCODING, Encoding
from edgeproof.records.evidence import Evidence


@dataclass(frozen=True)
class EncoderExport:
    network: EncoderNetwork
    recipe: Recipe
    name: str = "model"
    credits: Mapping[str, Any] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return self.network.program

    @property
    def encoding(self) -> Encoding:
        return self.program.encoder.encoding

    def matrix(self, module: nn.Module) -> Quantized | Tensor:
        """A layer's or the table's integers, or else its floats."""
        matrix = self.network.matrices[module]
        weights = self.network.weights
        return weights.matrix(matrix.name) or weights.source(matrix.weight)

    def gain(self, layer: nn.Module) -> Tensor | None:
        """What smoothing multiplies the layer's input by."""
        return self.network.gains.get(self.network.matrices[layer].name)


@dataclass(frozen=True)
class EncoderFile:
    """A model file, with what an app that has its folder knows of it."""

    path: Path
    encoding: Encoding
    reader: Reader


@dataclass(frozen=True)
class EncoderSubject:
    file: EncoderFile
    reference: Reference
    source: Reader
    tools: Path


class EncoderFormat(Protocol):
    def accept(self, export: EncoderExport) -> None:
        """Raise an InputError for what only the loaded model shows that the runtime cannot take."""

    def write(self, export: EncoderExport, folder: Path) -> None:
        """Add the model to a folder with the source's config and tokenizer."""

    def load(self, file: EncoderFile) -> FileRunner: ...

    def check_runtime(self, subject: EncoderSubject) -> Evidence:
        """Run the artifact as its users will."""


def shipped_with(file: Path, folder: Path, source: Encoding, reader: Reader) -> EncoderFile:
    """What its folder says of a file, from anywhere. The source's settings fill any gap."""
    encoding = Encoding.read(folder / ENCODING) if (folder / ENCODING).is_file() else source
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    names = config.get("id2label")
    if source.labels and encoding.labels == source.labels and isinstance(names, dict):
        encoding = encoding.but(labels=tuple(str(names.get(str(at))) for at in range(len(names))))
    if (folder / "tokenizer.json").is_file():
        reader = Reader(folder, source.limit)
    return EncoderFile(file, encoding, reader)
