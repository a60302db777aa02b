"""`manifest.json`: where an artifact came from, and a verdict that is bound to its files."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from edgeproof.checkpoint.files import read_json
from edgeproof.errors import InputError
from edgeproof.records.base import Record
from edgeproof.records.evidence import Figure, Gate, Sample, Status

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Source(Record):
    name: str
    """A Hub id if there is a revision, and otherwise a folder's name."""
    revision: str | None
    digests: dict[str, str]
    model_type: str
    license: str | None
    base: "Source | None" = None


class File(Record):
    sha256: str
    size: int


class Check(Record):
    gate: Gate
    name: str
    status: Status
    value: Figure = None
    limit: float | None = None
    first_bad_position: int | None = None
    detail: str = ""


class Layer(Record):
    name: str
    bits: int
    group_size: int
    method: str


class Quantization(Record):
    bits_per_weight: float
    """Over the blocks' weights, scales included."""
    layers: tuple[Layer, ...]
    sizes_mb: dict[str, float]
    """What the blocks, the embedding, the head and the rest take."""
    calibration: str | None
    held_out_kl: Figure


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    name: str
    """What {model} stands for in a target."""
    source: Source
    recipe: dict[str, Any]
    """The recipe's keys, with no paths. It always has name, format, bits and budget."""
    context: int
    window: int | None
    """The sliding window, if there is one within the context."""
    versions: dict[str, str]
    gates: dict[str, Any]
    status: Literal["passed", "failed"]
    reason: str | None
    checks: tuple[Check, ...]
    metrics: dict[str, float | int | None]
    kl_by_position: tuple[tuple[int, Figure], ...]
    samples: tuple[Sample, ...]
    quantization: Quantization | None
    files: dict[str, File]
    """Every file of the folder but this one."""


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Give a folder that edgeproof made.")
    data = read_json(path)
    version = data.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}. Upgrade edgeproof to read it.")
    try:
        return Manifest.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged ({field}: {first['msg']}). Convert again.") from None
