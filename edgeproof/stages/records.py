"""A planned job, and what one of its stages is given in its child process."""

from pathlib import Path
from typing import Any

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.pipeline import Job
from edgeproof.records.base import Record
from edgeproof.records.encoding import Encoding
from edgeproof.records.evidence import Gate
from edgeproof.records.manifest import DEFAULT_KIND, Route

EVIDENCE = "evidence.json"
LOWERING_EVIDENCE = "lowering.json"
"""The writer's warnings, if it had any. It lies among an artifact's files, and is not shipped."""
QUANTIZATION = "quantization.json"
BALANCE = "balance.json"
DECLARED_CONTEXT = "context"
GRAPH = "graph.json"
TRACE_ERROR = "trace_error.txt"
"""What the export stage writes in place of a graph: why the model has none."""
SIDECARS = "source"
"""The folder in a stage's output that has the source's config and tokenizer files."""


class JobPlan(Record):
    job: Job
    as_given: Job
    """The job as the user wrote it: before planning and remedies, and with the user's paths."""
    checkpoint: Checkpoint
    context: int
    route: Route | None = None
    """The one that is expected, once that has been looked into. The export has the last word."""
    memory_bytes: int
    stage_keys: dict[str, str] = {}  # noqa: RUF012
    """Each stage's key in the workspace, in the order that they run."""
    files: dict[Path, str] = {}  # noqa: RUF012
    """The digest of each of the user's files that the keys stand for."""
    artifact: Path | None = None
    """A model file from elsewhere, which is checked in place of one that the job would make."""
    artifact_digest: str | None = None
    """Of that file and of all that its runtime reads with it."""
    warnings: tuple[str, ...] = ()
    credits: dict[str, Any] = {}  # noqa: RUF012
    """The licence and origin that a file may state."""

    @property
    def encoding(self) -> Encoding | None:
        """The checkpoint's, with the job's own limit."""
        source = self.checkpoint.encoding
        return source.but(limit=self.context) if source else None

    @property
    def kind(self) -> str:
        return self.encoding.kind if self.encoding else DEFAULT_KIND

    @property
    def stages(self) -> list[str]:
        return list(self.stage_keys)


class StageInput(Record):
    stage: str
    gate: Gate | None = None
    """The gate that it writes evidence for."""
    plan: JobPlan
    inputs: dict[str, Path]
    """The folders of the stages that it needs, and of no other: its key covers only those."""
    tools: Path
    """Where a check may install a runtime."""
    sharers: int = 1
    """How many jobs divide the cores between them."""
