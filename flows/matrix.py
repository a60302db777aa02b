"""The body of every flow: fan out over models × recipes, collect, report."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import suppress
from functools import partial
from typing import Any

from prefect import get_run_logger
from prefect.runtime import flow_run
from prefect.states import State

from edgeproof.config.pipeline import Pipeline
from edgeproof.flows import summary
from edgeproof.flows.job import Machine, OnStage, convert, failed, release
from edgeproof.flows.threads import DaemonTaskRunner
from edgeproof.outcome import Outcome
from edgeproof.stages.admission import Capacity
from edgeproof.stages.plan import JobPlan, is_cached
from edgeproof.stages.worker import stop_workers, warm_up
from edgeproof.tasks import step
from edgeproof.tasks.track import compare, track
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace

SPARE_THREADS = 2
"""For the jobs that publish and track while others convert."""
STOP_SECONDS = 5


class Matrix:
    """The jobs of one flow run, and what they share."""

    def __init__(
        self,
        pipeline: Pipeline,
        planned: Sequence[JobPlan | Outcome],
        on_stage: OnStage | None = None,
    ) -> None:
        self.pipeline, self.planned = pipeline, planned
        self.machine = Machine(Workspace.open(), Capacity.of(pipeline), on_stage)
        self.uncached = {
            index
            for index, item in enumerate(planned)
            if isinstance(item, JobPlan) and not is_cached(item, self.machine.workspace)
        }
        if self.uncached and not pipeline.ray:
            warm_up()
        self.convert: Callable[[JobPlan], Outcome] = partial(convert, machine=self.machine)
        self.tracker = Tracker(self.machine.workspace)
        self.parent: str | Exception = ""
        self.finished: dict[int, Outcome] = {}
        self.links: dict[int, str | None] = {}

    @property
    def outcomes(self) -> list[Outcome]:
        return [self.finished[index] for index in range(len(self.planned))]


@step(name="job", task_run_name="{item.job.name} · {item.job.recipe.name}")
def run_job(matrix: Matrix, index: int, item: JobPlan | Outcome) -> State[Any]:
    run_id = _open_child(matrix, item)
    outcome = matrix.convert(item) if isinstance(item, JobPlan) else item
    try:
        if isinstance(run_id, Exception):
            raise run_id  # The conversion is kept, but nothing goes out unrecorded.
        outcome = release(outcome, matrix.machine)
        matrix.machine.begin(outcome.job, "track")
        track(matrix.tracker, run_id, outcome)
        matrix.links[index] = matrix.tracker.url(run_id)
    except Exception as error:
        outcome = failed(outcome, error)
    matrix.finished[index] = outcome
    return summary.state([outcome])


def run_matrix(matrix: Matrix) -> State[Any]:
    """Run every job inside the current flow run. Its state is Failed unless all of them passed."""
    futures: dict[Future[Any], int] = {}
    with matrix.machine.workspace.in_use():
        try:
            _open_parent(matrix)
            runner = DaemonTaskRunner(matrix.machine.capacity.parallel + SPARE_THREADS)
            progress = summary.Progress(len(matrix.planned))
            for index in sorted(range(len(matrix.planned)), key=matrix.uncached.__contains__):
                parameters = {"matrix": matrix, "index": index, "item": matrix.planned[index]}
                futures[runner.submit(run_job, parameters).wrapped_future] = index
            for future in as_completed(futures):
                _collect(matrix, futures[future], future)
                progress.advance()
            _close_parent(matrix)
        except BaseException:
            _stop(matrix, list(futures))
            raise
    link = matrix.tracker.url(matrix.parent) if isinstance(matrix.parent, str) else None
    summary.show(matrix.outcomes, matrix.links, link)
    return summary.state(matrix.outcomes)


def _collect(matrix: Matrix, index: int, future: Future[Any]) -> None:
    if index not in matrix.finished:
        crash = RuntimeError(future.exception() or future.result().message)
        matrix.finished[index] = failed(Outcome(job=matrix.planned[index].job), crash)
    get_run_logger().info("%s", summary.line(matrix.finished[index]))


def _open_parent(matrix: Matrix) -> None:
    tags = {"prefect.flow_run_id": flow_run.id, "prefect.flow_run_name": flow_run.name}
    try:
        matrix.parent = matrix.tracker.start(matrix.pipeline.name, tags)
    except Exception as error:
        matrix.parent = error


def _open_child(matrix: Matrix, item: JobPlan | Outcome) -> str | Exception:
    if isinstance(matrix.parent, Exception):
        return matrix.parent
    try:
        return matrix.tracker.start_job(matrix.parent, item.job)
    except Exception as error:
        return error


def _close_parent(matrix: Matrix) -> None:
    if isinstance(matrix.parent, str):
        try:
            compare(matrix.tracker, matrix.parent, matrix.outcomes)
        except Exception as error:
            matrix.finished = {index: failed(o, error) for index, o in matrix.finished.items()}


def _stop(matrix: Matrix, futures: list[Future[Any]]) -> None:
    """Ctrl-C, or a cancellation: kill the running stages and close the MLflow runs."""
    matrix.machine.stopping.set()
    running = {future for future in futures if not future.cancel()}
    deadline = time.monotonic() + STOP_SECONDS
    stop_workers()
    while (running := wait(running, timeout=0.2).not_done) and time.monotonic() < deadline:
        stop_workers()  # A stage may have been just about to start.
    if isinstance(matrix.parent, str) and matrix.parent:
        with suppress(Exception):  # The reason for stopping is the one to report.
            matrix.tracker.abandon(matrix.parent)
