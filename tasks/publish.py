"""Send a passed artifact to a target."""

from typing import Any

from edgeproof.config.target import Target
from edgeproof.outcome import Outcome, Publication
from edgeproof.publish import release
from edgeproof.publish.revise import HeldBack
from edgeproof.stages.machine import Machine
from edgeproof.stages.regression import check_task_regression
from edgeproof.tasks import task


@task("publish · {outcome.job.name} · {outcome.job.recipe.name} · {place}")
def publish(outcome: Outcome, machine: Machine, target: Target, place: str) -> Outcome:
    job = outcome.job
    folder = outcome.folder
    assert folder
    machine.begin(job, "publish")
    try:
        force = bool(machine.forced)
        rows = job.task_file
        calibration = job.calibration_file
        check_task_regression(folder, target, rows, job.scoring, calibration, force)
        done = release.publish(folder, target, force)
        state: Any = "published" if done.uploaded else "unchanged"
        told = Publication(
            location=done.location, state=state, release=done.release, files=done.files
        )
    except HeldBack as held:
        told = Publication(
            location=place, state="held back", release=held.release, files=held.files
        )
    return outcome.but(publications=(*outcome.publications, told))
