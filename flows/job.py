"""One job: download → export → quantize → lower → checks → publish, if passed → track."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from edgeproof.config.pipeline import Job
from edgeproof.errors import EdgeproofError
from edgeproof.outcome import Outcome
from edgeproof.process.admission import admitted, check_fits
from edgeproof.publish.places import place_of
from edgeproof.stages.execute import with_likely_route
from edgeproof.stages.machine import Machine
from edgeproof.stages.matrix import Matrix
from edgeproof.stages.mending.search import Made, Search, recalled
from edgeproof.stages.plan import check_disk
from edgeproof.stages.records import JobPlan
from edgeproof.tasks import task
from edgeproof.tasks.convert import STAGE_TASKS, attempt, download, package
from edgeproof.tasks.publish import publish
from edgeproof.tasks.show import explanation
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
        self.cut_short = set[int]()  # Those that ended because the run was stopped.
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
        outcome = convert(plan, machine)

    if run.matrix.points:  # Until the sweep has ended.
        outcome = outcome.but(chosen=False)
    if outage:  # The conversion is kept, but nothing goes out without a record.
        run.outcomes[index] = outcome.failed(outage)
    else:
        deliver(run, index, outcome, job)
    if run.outcomes[index].status != "passed":
        raise EdgeproofError(explanation(run.outcomes[index].result()))


def deliver(run: Run, index: int, outcome: Outcome, job: Job) -> None:
    """Publish what passed to the job's targets, and record the outcome in MLflow and in the run."""
    machine = run.matrix.machine
    for target in job.targets if outcome.status == "passed" else ():
        place = redact(place_of(target, job.name, job.recipe.model_dump()))
        outcome = run.outcomes[index] = _attempt(publish, outcome, machine, target, place)
    run.outcomes[index] = _attempt(track, outcome, machine, run.tracker, run.children[index])


def convert(plan: JobPlan, machine: Machine) -> Outcome:
    """Make the job's file, mend it if it fails, and package the one that the verdict is on."""
    entries: list[Entry] = []
    try:
        made = None if machine.forced else recalled(plan, machine.workspace)
        return package(plan, machine, made or _search(plan, machine, entries))
    except Exception as error:
        return Outcome(job=plan.job, usage={e.stage: e.usage for e in entries}).failed(error)


def _search(first: JobPlan, machine: Machine, entries: list[Entry]) -> Made:
    """`entries` gets each stage that ends, for the record of a job that then does not."""
    workspace = machine.workspace
    held_bytes = 0

    def run_stages(plan: JobPlan, stages: list[str]) -> Iterator[Entry]:
        nonlocal held_bytes
        if "lower" in stages:  # A remedy may take more memory than the job was admitted with.
            needed = with_likely_route(plan, workspace).memory_bytes
            if needed > held_bytes:
                check_fits(needed, machine.capacity)
                room.close()
                tell = partial(machine.begin, plan.job, "waiting for other jobs to end")
                turn = admitted(needed, machine.capacity, workspace, machine.stopping, tell)
                room.enter_context(turn)
                held_bytes = needed
            check_disk(plan, workspace)
        if not entries:
            download(plan, machine)
        for entry in machine.run_stages(plan, stages, partial(_run_stage, plan, machine)):
            entries.append(entry)
            yield entry

    with ExitStack() as room:
        return Search(first, workspace, run_stages, partial(attempt, first, machine)).result()


def _run_stage(plan: JobPlan, machine: Machine, stage: str) -> Entry:
    return STAGE_TASKS[stage](plan, machine)


def _attempt(action: Callable[..., Outcome], outcome: Outcome, *more: object) -> Outcome:
    """A target that fails does not hold back the others, nor the record."""
    try:
        return action(outcome, *more)
    except Exception as error:
        return outcome.failed(error)
