"""Keep a release that does the user's task better than its successor."""

from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checks.task import Paired
from edgeproof.config.target import Target
from edgeproof.errors import InputError, PublishError
from edgeproof.publish import release
from edgeproof.records.manifest import Manifest, read_manifest
from edgeproof.records.task import Scoring
from edgeproof.stages.trial import Trial, run_trial
from edgeproof.workspace import Workspace


def check_task_regression(
    folder: Path,
    target: Target,
    task: Path | None,
    scoring: Scoring | None = None,
    calibration: Path | None = None,
) -> None:
    """Scores from the same rows are compared as they stand. Otherwise both models answer now."""
    new, allowed = read_manifest(folder), target.max_task_regression
    if allowed is None or not (live := release.live(target, new)) or live.manifest == new:
        return
    if not (scores := _recorded(live.manifest, new)):
        if task is None:
            raise InputError(
                f"max_task_regression: {live.location} and {folder} have no scores from the same "
                "rows. Give the task, so that both can answer it."
            )
        with TemporaryDirectory(dir=Workspace.open().folder("scratch")) as copy:
            live.copy_to(Path(copy))
            trials = (
                Trial(artifact=path, task=task, calibration=calibration)
                for path in (Path(copy), folder)
            )
            try:
                before, after = map(run_trial, trials)
            except InputError as error:
                cause = str(error).replace(copy, live.location)
                raise PublishError(f"max_task_regression cannot be checked: {cause}") from None
        paired = Paired.of(before, after, scoring)
        scores = paired.score(0), paired.score(1)
    if round(scores[0] - scores[1], 9) > allowed:
        raise PublishError(
            f"{live.location} keeps its release: it scores {scores[0]:.1%} on the task, and the "
            f"new one {scores[1]:.1%}. Raise max_task_regression ({allowed:g}) to publish it."
        )


def _recorded(live: Manifest, new: Manifest) -> tuple[float, float] | None:
    if live.task and new.task and live.task.but(file="") == new.task.but(file=""):
        return live.metrics["task_score"] or 0, new.metrics["task_score"] or 0
    return None
