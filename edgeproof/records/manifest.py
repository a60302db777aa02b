"""`manifest.json`: where an artifact came from, and a verdict that is bound to its files."""

import json
from pathlib import Path
from typing import Any, Final, Literal

from pydantic import ValidationError

from edgeproof.errors import InputError
from edgeproof.records.base import Record
from edgeproof.records.encoding import Encoding
from edgeproof.records.evidence import Example, Figure, Gate, Sample, Serving, Status
from edgeproof.records.task import Task

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
REPORT = "report.html"
ORIGINALS = "manifests"
"""Holds, by recipe, each artifact's own version of the files that a release shares."""
DEFAULT_KIND = "text-generation"
Route = Literal["direct", "second"]
DIRECT: Final = "direct"
FALLBACK: Final = "second"
"""As recipes and manifests spell the fallback route."""
DISTANCES = ("kl_first", "kl", "label_kl", "cosine_error")


class Source(Record):
    name: str
    """A Hub id if there is a revision, and otherwise a folder's name."""
    revision: str | None
    digests: dict[str, str]
    model_type: str
    license: str | None
    license_name: str | None = None
    license_link: str | None = None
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
    key: str | None = None
    """The key of `gates` that sets the limit. One that starts with min_ sets a least."""
    first_bad_position: int | None = None
    detail: str = ""


class Layer(Record):
    name: str
    bits: int
    group_size: int
    method: str


class Tuning(Record):
    """Stored manifests have this if their recipe had the method `tune`."""

    steps: int
    planned_steps: int
    """More than `steps` if the time ran out."""
    kl_before: Figure
    kl_after: Figure
    """Both on held-out rows. What was tuned is kept only if this is the lower."""


class Quantization(Record):
    bits_per_weight: float
    """Over the blocks' weights, scales included."""
    layers: tuple[Layer, ...]
    sizes_mb: dict[str, float]
    """What the blocks, the embedding, the head and the rest take."""
    calibration: str | None
    held_out_kl: Figure
    """For an embedding model, one less the cosine."""
    half_head: bool = False
    """Whether the head stays in fp16."""
    tuning: Tuning | None = None
    note: str | None = None
    """What a user should be told, such as that the source's own grid was kept."""


class Candidate(Record):
    """One size of vocabulary that `vocabulary: auto` weighed."""

    tokens: int
    loss: float
    """What trimming adds to the loss on held-out text, in nats a token."""
    loss_share: float
    """The same as a share of the original's loss, on the text where that is highest."""
    rounding_kl: float | None = None
    """What the bits that `max_size` then leaves would add. None if not even the fewest fit."""
    least_mb: float | None = None
    """The download with the fewest bits in every layer."""


class Balance(Record):
    """What `vocabulary: auto` chose, and why."""

    tokens: int
    note: str
    candidates: tuple[Candidate, ...]


class Attempt(Record):
    """One file that a job made on its way to the verdict."""

    remedy: str | None
    """What was tried, in words. None for the recipe as it was given."""
    changes: dict[str, Any]
    """The keys in which its recipe differs from the one that was given."""
    status: Literal["passed", "failed", "error"]
    reason: str | None
    metrics: dict[str, float | int | None]
    final: bool = False
    """Whether the job's verdict is on this one."""


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    name: str
    """What {model} stands for in a target."""
    kind: str = DEFAULT_KIND
    encoding: Encoding | None = None
    """Of every kind but the one that writes text."""
    origin: str | None = None
    """What the versions of one model have in common, so that no other takes their place."""
    source: Source
    license: str | None = None
    """The pipeline's `license` key."""
    recipe: dict[str, Any]
    """The recipe's keys, with no paths. It always has name, format, bits and budget."""
    route: Route | None = None
    """How the file was written, if that is known."""
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """What every check gave the chat template. The shipped one has them as its defaults."""
    context: int
    window: int | None
    """The sliding window, if there is one within the context."""
    versions: dict[str, str]
    runtime: dict[str, str] = {}  # noqa: RUF012
    """The oldest version of each runtime that is known to run it."""
    gates: dict[str, Any]
    changed_limits: dict[str, Any] = {}  # noqa: RUF012
    """The default of each key of `gates` that has another value here."""
    status: Literal["passed", "failed"]
    reason: str | None
    warnings: tuple[str, ...] = ()
    checks: tuple[Check, ...]
    metrics: dict[str, float | int | None]
    kl_by_position: tuple[tuple[int, Figure], ...]
    samples: tuple[Sample, ...]
    task: Task | None = None
    example: Example | None = None
    serving: Serving | None = None
    balance: Balance | None = None
    quantization: Quantization | None
    attempts: tuple[Attempt, ...] = ()
    """In order, the first included. Empty if no remedy was tried."""
    files: dict[str, File]
    """Every file of the folder but this one and, unless it is to be published, the report."""

    @property
    def distance(self) -> float | None:
        """From the original, on the probes that every file reads. `kl` may be on longer ones."""
        found = [self.metrics[name] for name in DISTANCES if name in self.metrics]
        return found[0] if found else None

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.route == FALLBACK:
            notes.append("It took the fallback route, whose files are slower.")
        if self.balance:
            notes.append(self.balance.note)
        if self.quantization and self.quantization.note:
            notes.append(self.quantization.note)
        overlap = self.metrics.get("index_overlap")
        if overlap is not None and self.status == "passed":
            notes.append(
                f"It can search an index that the original built: it finds {overlap:.0%} of the "
                "original's nearest neighbours there."
            )
        elif overlap is not None:
            notes.append("Do not search an index that the original built with it.")
        if self.recipe.get("budget") == "task" and self.status == "passed":
            notes.append("It is proven for its task alone.")
        return tuple(notes)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Give a folder that edgeproof made.")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}. Upgrade edgeproof to read it.")
    try:
        return Manifest.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged ({field}: {first['msg']}). Convert again.") from None
