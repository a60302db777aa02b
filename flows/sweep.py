"""The end of a sweep: once every point has its verdict, publish the smallest that passed."""

from edgeproof.flows.job import Run, deliver
from edgeproof.outcome import Outcome
from edgeproof.publish.smallest import smallest
from edgeproof.stages.machine import Machine
from edgeproof.stages.reports import stored_report
from edgeproof.stages.sweep import under_name
from edgeproof.tasks import task
from edgeproof.tracking.report import run_report


@task("choose · {outcome.job.name} · {outcome.job.recipe.name}")
def choose(outcome: Outcome, machine: Machine, name: str) -> Outcome:
    machine.begin(outcome.job, "choose")
    return under_name(outcome, name, machine.workspace)


def finish_sweep(run: Run) -> None:
    matrix = run.matrix
    run.outcomes = [outcome.but(chosen=False) for outcome in run.outcomes]
    index = smallest([outcome.result() for outcome in run.outcomes])
    if index is not None:
        origin = matrix.points[index].origin
        point = run.outcomes[index]
        outcome = point.but(chosen=True, job=point.job.but(targets=origin.targets))
        run.outcomes[index] = outcome  # In case the run is stopped before it is published.
        try:
            outcome = choose(outcome, matrix.machine, origin.recipe.name)
        except Exception as error:
            outcome = outcome.failed(error)
        deliver(run, index, outcome, origin)
    report = stored_report(run_report(matrix.title, run.outcomes), matrix.machine.workspace)
    run.outcomes = [outcome.but(sweep_report=report) for outcome in run.outcomes]
