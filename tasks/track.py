"""Record jobs and runs in MLflow."""

from edgeproof.records.outcome import Outcome
from edgeproof.tasks import step
from edgeproof.tracking.runs import Tracker


@step(task_run_name="track · {outcome.job.name} · {outcome.job.recipe.name}")
def track(tracker: Tracker, run_id: str, outcome: Outcome) -> None:
    tracker.finish_job(run_id, outcome)


@step(name="compare", task_run_name="compare the jobs")
def compare(tracker: Tracker, parent: str, outcomes: list[Outcome]) -> None:
    tracker.finish(parent, outcomes)
