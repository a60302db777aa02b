"""One job: download → export → quantize → lower → checks → publish, if passed → track."""

from collections.abc import Callable
from typing import Any

from edgeproof.config.pipeline import Job
from edgeproof.errors import EdgeproofError
from edgeproof.outcome import Outcome
from edgeproof.process.admission import admitted
from edgeproof.publish.places import place_of
from edgeproof.stages.execute import with_likely_route
from edgeproof.stages.machine import Machine
from edgeproof.stages.matrix import Matrix
from edgeproof.stages.plan import check_disk
from edgeproof.stages.records import JobPlan
from edgeproof.tasks import task
from edgeproof.tasks.convert import STAGE_TASKS, download, package
from edgeproof.tasks.publish import publish
from edgeproof.tasks.track import track
from edgeproof.text.redact import redact
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Entry


class Run:
    """What the jobs of one flow run share."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.stopping = matrix.machine.stopping
        self.ended = set[int]()
        self.outcomes = [Outcome(job=job) for job in matrix.jobs]  # As far as each has come.
        self.on_cluster: Callable[[JobPlan], Outcome] | None = None
        self.parent = ""
        self.children = dict[int, str]()  # Its runs in MLflow.
        self.outage: EdgeproofError | None = None
        try:
            self.tracker = Tracker(matrix.machine.workspace)
        except EdgeproofError as error:
            self.outage = error

    def __getstate__(self) -> dict[str, Any]:
        """Prefect sends Ray the enclosing task's parameters. A node has no use for this one."""
        return {}


@task("{job.name} · {job.recipe.name}", name="job")
def run_job(run: Run, index: int, job: Job) -> None:
    plan = run.matrix.planned[index]
    machine = run.matrix.machine
    outage = run.outage
    try:
        if not outage:
            run.children[index] = run.tracker.start_job(run.parent, job)
    except EdgeproofError as error:
        outage = error

    if isinstance(plan, Outcome):
        outcome = plan
    elif run.on_cluster and index in run.matrix.uncached:
        outcome = run.on_cluster(plan)
    else:
        outcome = convert(plan, machine, cached=index not in run.matrix.uncached)

    if outage:  # The conversion is kept, but nothing goes out without a record.
        outcome = outcome.failed(outage)
    else:
        for target in job.targets if outcome.status == "passed" else ():
            place = redact(place_of(target, job.name, job.recipe.model_dump()))
            outcome = run.outcomes[index] = _attempt(publish, outcome, machine, target, place)
        outcome = _attempt(track, outcome, machine, run.tracker, run.children[index])
    run.outcomes[index] = outcome
    if outcome.status != "passed":
        raise EdgeproofError(outcome.result().reason)


def convert(plan: JobPlan, machine: Machine, cached: bool) -> Outcome:
    entries: list[Entry] = []
    try:
        if not cached:
            plan = with_likely_route(plan, machine.workspace)
            with admitted(plan.memory_bytes, machine.capacity, machine.workspace, machine.stopping):
                check_disk(plan, machine.workspace)
                download(plan, machine)
                entries += machine.run_stages(plan, lambda stage: STAGE_TASKS[stage](plan, machine))
        return package(plan, machine, entries)
    except Exception as error:
        return Outcome(job=plan.job, usage={e.stage: e.usage for e in entries}).failed(error)


def _attempt(action: Callable[..., Outcome], outcome: Outcome, *more: object) -> Outcome:
    """A target that fails does not hold back the others, nor the record."""
    try:
        return action(outcome, *more)
    except Exception as error:
        return outcome.failed(error)
