"""Record jobs and runs in MLflow."""

from edgeproof.outcome import Outcome
from edgeproof.stages.machine import Machine
from edgeproof.tasks import task
from edgeproof.tracking.runs import Tracker


@task("track · {outcome.job.name} · {outcome.job.recipe.name}")
def track(outcome: Outcome, machine: Machine, tracker: Tracker, run_id: str) -> Outcome:
    machine.begin(outcome.job, "track")
    if outcome.chosen:  # Its figures were recorded before the sweep ended.
        tracker.close_job(run_id, outcome)
    else:
        tracker.finish_job(run_id, outcome)
    return outcome


@task("compare the jobs")
def compare(outcomes: list[Outcome], tracker: Tracker, parent: str) -> None:
    tracker.finish(parent, outcomes)
