"""How a job ended: in full for the pipeline, and in brief for its caller."""

from pathlib import Path
from typing import Literal

from edgeproof.config.pipeline import Job
from edgeproof.errors import InputError, describe
from edgeproof.records.base import Record
from edgeproof.records.manifest import Attempt, Manifest
from edgeproof.records.task import Pair, Scoring
from edgeproof.text.redact import redact
from edgeproof.workspace import Usage

Status = Literal["passed", "failed", "error"]
NOT_PUBLISHED = "Nothing was published."


class Publication(Record):
    """What one target did with an artifact."""

    location: str
    state: Literal["published", "unchanged", "held back"]
    release: str
    """The id of the release that the place holds now."""
    files: str
    """Where that release's files are: the place itself, except on S3."""


class Advice(Record):
    """What to do about a job that did not pass."""

    text: str
    """Whole sentences: whose limit it is, what was published, and the next step."""
    command: str | None = None
    """The next command, quoted for a shell."""


class Result(Record):
    """One row of `--json`, and what the Python API returns."""

    model: str
    recipe: str
    status: Status
    path: Path | None
    cached: bool
    reason: str | None
    metrics: dict[str, float | int | None]
    report: Path | None = None
    published: tuple[Publication, ...] = ()
    scoring: Scoring | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """How it was made, where that is not as usual."""
    attempts: tuple[Attempt, ...] = ()
    recipe_file: Path | None = None
    """The final recipe, if remedies changed it and it passed. `--recipe` takes this file."""
    advice: Advice | None = None
    passes_task_budget: bool = False
    """Whether a file that failed would pass with the budget `task`."""
    chosen: bool | None = None
    """In a sweep, whether it is the smallest file that passed."""
    sweep_report: Path | None = None


class Outcome(Record):
    job: Job
    folder: Path | None = None
    manifest: Manifest | None = None
    """Present, with the folder, whenever the checks came to a verdict."""
    error: str | None = None
    refused: bool = False
    """The error is in what the user gave."""
    cached: bool = False
    usage: dict[str, Usage] = {}  # noqa: RUF012
    """Time and peak memory by stage, from when each really ran."""
    pairs: tuple[Pair, ...] = ()
    """The task's rows that its report shows."""
    report: Path | None = None
    publications: tuple[Publication, ...] = ()
    recipe_file: Path | None = None
    advice: Advice | None = None
    passes_task_budget: bool = False
    chosen: bool | None = None
    sweep_report: Path | None = None

    @property
    def published(self) -> tuple[str, ...]:
        """The locations that now hold this artifact."""
        return tuple(each.location for each in self.publications if each.state != "held back")

    @property
    def status(self) -> Status:
        return "error" if self.error or not self.manifest else self.manifest.status

    def failed(self, error: BaseException) -> "Outcome":
        """With this error added to what was wrong already."""
        message = redact(describe(error))
        earlier = self.result().reason or ""
        refused = self.refused or (isinstance(error, InputError) and not self.manifest)
        both = earlier if message in earlier else f"{earlier} {message}".strip()
        return self.but(error=both, refused=refused)

    def _unpublished(self) -> Advice | None:
        """For an error, whose own message says what to do."""
        if self.status == "passed" or not self.job.targets or self.publications:
            return None
        return Advice(text=NOT_PUBLISHED)

    def result(self) -> Result:
        metrics = dict(self.manifest.metrics) if self.manifest else {}
        for stage, usage in self.usage.items():
            metrics |= {f"{stage}_seconds": usage.seconds, f"{stage}_peak_mb": usage.peak_mb}
        return Result(
            model=self.job.model,
            recipe=self.job.recipe.name,
            status=self.status,
            path=self.folder,
            cached=self.cached,
            reason=self.error or (self.manifest.reason if self.manifest else None),
            metrics=metrics,
            report=self.report,
            published=self.publications,
            scoring=self.manifest.task.scoring if self.manifest and self.manifest.task else None,
            warnings=self.manifest.warnings if self.manifest else (),
            notes=self.manifest.notes if self.manifest else (),
            attempts=self.manifest.attempts if self.manifest else (),
            recipe_file=self.recipe_file,
            advice=self.advice or self._unpublished(),
            passes_task_budget=self.passes_task_budget,
            chosen=self.chosen,
            sweep_report=self.sweep_report,
        )
