"""Keep a release that does the user's task better than its successor."""

import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checks.task import Z_95, Paired
from edgeproof.config.rows import RowFile
from edgeproof.config.scoring import Function
from edgeproof.config.target import Target
from edgeproof.errors import InputError, PublishError
from edgeproof.publish import release
from edgeproof.records.manifest import Manifest, read_manifest
from edgeproof.records.task import BuiltInScoring
from edgeproof.stages.answering import AnswerRequest, answers_of
from edgeproof.workspace import Workspace


@dataclass(frozen=True)
class Scores:
    live: float
    new: float
    error: float
    """The standard error of their difference."""

    @property
    def drop(self) -> float:
        return round(self.live - self.new, 9)

    @property
    def is_clear_loss(self) -> bool:
        return self.drop > Z_95 * self.error


def check_task_regression(
    folder: Path,
    target: Target,
    task: RowFile | None,
    scoring: BuiltInScoring | Function | None = None,
    calibration: RowFile | None = None,
    force: bool = False,
) -> None:
    """Refuse a loss over `max_task_regression`. Where that is not set, refuse any clear loss.

    `force` lifts only that default.
    """
    new = read_manifest(folder)
    allowed = target.max_task_regression
    has_score = "task_score" in new.metrics
    if allowed is None and (force or not (has_score or task)):
        return
    live = release.live(target, new)
    if not live or live.manifest == new:
        return
    remedy = "Add --force" if allowed is None else "Raise or remove max_task_regression"
    scores = _recorded(live.manifest, new)
    # Answers row by row tell a small loss from chance, which two totals cannot.
    in_doubt = scores and allowed is None and scores.drop > 0 and not scores.is_clear_loss
    if task and (not scores or in_doubt):
        request = AnswerRequest(artifact=folder, task=task, calibration=calibration)
        try:
            scores = _measured(live, request, scoring)
        except InputError as error:
            raise PublishError(
                f"{live.location} keeps its release, with which the new one cannot be compared: "
                f"{error} {remedy} to publish it all the same."
            ) from None
        if not scores and allowed is None:  # Rows with no right answer favour neither.
            return
        if not scores:
            raise InputError(f"max_task_regression: no row of {task.path} has a right answer.")
    if not scores:
        raise InputError(
            f"{live.location} and {folder} have no scores from the same rows. Give the task, so "
            f"that both can answer it. {remedy} to publish without that."
        )
    if scores.is_clear_loss if allowed is None else scores.drop > allowed:
        raise PublishError(
            f"{live.location} keeps its release: it scores {scores.live:.1%} on the task, and the "
            f"new one {scores.new:.1%}. {remedy} to publish it all the same."
        )


def _recorded(live: Manifest, new: Manifest) -> Scores | None:
    """The manifests' scores, if they are from the same rows under the same scoring."""
    if not live.task or not new.task or live.task.but(file="") != new.task.but(file=""):
        return None
    before = live.metrics.get("task_score")
    after = new.metrics.get("task_score")
    if before is None or after is None:
        return None
    # No row's score has a larger variance than one that is 0 or 1.
    variance = before * (1 - before) + after * (1 - after) + 1 / new.task.rows
    return Scores(before, after, math.sqrt(variance / new.task.rows))


def _measured(
    live: release.Live, request: AnswerRequest, scoring: BuiltInScoring | Function | None
) -> Scores | None:
    """Both artifacts' scores on the same rows, or None if no row has a right answer."""
    with TemporaryDirectory(dir=Workspace.open().folder("scratch")) as copy:
        live.copy_to(Path(copy))
        try:
            before = answers_of(request.but(artifact=Path(copy)))
        except InputError as error:
            raise InputError(str(error).replace(copy, live.location)) from None
    paired = Paired.of(before, answers_of(request), scoring)
    return Scores(paired.score(0), paired.score(1), paired.error) if paired.scores else None
