"""The body of every flow: fan out over models and recipes, collect, report."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import ExitStack
from itertools import compress
from typing import Any

from prefect import get_run_logger
from prefect.states import State
from prefect.utilities.annotations import quote

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import EdgeproofError
from edgeproof.flows import summary
from edgeproof.flows.cluster import Cluster
from edgeproof.flows.job import Machine, OnStage, convert, failed, release
from edgeproof.flows.threads import DaemonTaskRunner
from edgeproof.flows.tracking import Tracking
from edgeproof.records.outcome import Outcome
from edgeproof.stages.admission import Capacity
from edgeproof.stages.plan import JobPlan, is_cached
from edgeproof.stages.worker import stop_workers, warm_up
from edgeproof.tasks import step
from edgeproof.workspace import Workspace

SPARE_THREADS = 2
"""For the jobs that publish and track while others convert."""
RAY_THREADS = 64
STOP_SECONDS = 5


class Matrix:
    """The jobs of one flow run, and what they share."""

    def __init__(
        self,
        pipeline: Pipeline,
        planned: Sequence[JobPlan | Outcome],
        on_stage: OnStage | None = None,
    ) -> None:
        workspace = Workspace.open()
        self.name, self.planned = pipeline.name, planned
        self.uncached = [isinstance(p, JobPlan) and not is_cached(p, workspace) for p in planned]
        capacity = Capacity.of(pipeline)
        needs = [p.memory_bytes for p in compress(planned, self.uncached) if isinstance(p, JobPlan)]
        self.machine = Machine(workspace, capacity, on_stage, capacity.at_once(needs))
        self.cluster = Cluster(pipeline.ray, self.machine) if pipeline.ray else None
        if any(self.uncached) and not self.cluster:
            warm_up()
        self.tracking = Tracking(workspace)
        self.finished: dict[int, Outcome] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Prefect sends Ray the enclosing task's parameters. A node has no use for this one."""
        return {}

    @property
    def outcomes(self) -> list[Outcome]:
        return [self.finished[index] for index in range(len(self.planned))]


@step(name="job", task_run_name="{item.job.name} · {item.job.recipe.name}")
def run_job(matrix: Matrix, index: int, item: JobPlan | Outcome) -> State[Any]:
    unrecorded = matrix.tracking.start_job(index, item.job)
    if isinstance(item, Outcome):
        outcome = item
    elif matrix.cluster and matrix.uncached[index]:
        outcome = matrix.cluster.convert(item)
    else:
        outcome = convert(item, matrix.machine)
    try:
        if unrecorded:
            raise unrecorded  # The conversion is kept, but nothing goes out without a record.
        outcome = release(outcome, matrix.machine)
        matrix.machine.begin(item.job, "track")
        matrix.tracking.finish_job(index, outcome)
    except Exception as error:
        outcome = failed(outcome, error)
    matrix.finished[index] = outcome
    return summary.state([outcome])


def run_matrix(matrix: Matrix) -> State[Any]:
    """Run every job inside the current flow run. Its state is Failed unless all of them passed."""
    indices = range(len(matrix.planned))
    futures: dict[Future[Any], int] = {}
    with matrix.machine.workspace.in_use(), ExitStack() as stack:
        try:
            matrix.tracking.start(matrix.name)
            threads = matrix.machine.capacity.parallel + SPARE_THREADS
            if matrix.cluster:
                threads = RAY_THREADS
                stack.enter_context(matrix.cluster.connected(matrix.planned))
            runner, progress = DaemonTaskRunner(threads), summary.Progress(len(indices))
            for index in sorted(indices, key=matrix.uncached.__getitem__):
                item = quote(matrix.planned[index])
                parameters = {"matrix": matrix, "index": index, "item": item}
                futures[runner.submit(run_job.task, parameters).wrapped_future] = index
            for future in as_completed(futures):
                _collect(matrix, futures[future], future)
                progress.advance()
            _compare(matrix)
        except BaseException:
            _stop(matrix, list(futures))
            raise
    summary.show(matrix.outcomes, list(map(matrix.tracking.url, indices)), matrix.tracking.url())
    return summary.state(matrix.outcomes)


def _collect(matrix: Matrix, index: int, future: Future[Any]) -> None:
    if index not in matrix.finished:
        crash = RuntimeError(future.exception() or future.result().message)
        matrix.finished[index] = failed(Outcome(job=matrix.planned[index].job), crash)
    get_run_logger().info("%s", summary.line(matrix.finished[index]))


def _compare(matrix: Matrix) -> None:
    try:
        matrix.tracking.finish(matrix.outcomes)
    except EdgeproofError as error:
        for index, outcome in matrix.finished.items():
            matrix.finished[index] = outcome if outcome.error else failed(outcome, error)


def _stop(matrix: Matrix, futures: list[Future[Any]]) -> None:
    """Ctrl-C, or a cancellation: kill the running stages and close the MLflow runs."""
    matrix.machine.stopping.set()
    running = {future for future in futures if not future.cancel()}
    deadline = time.monotonic() + STOP_SECONDS
    stop_workers()
    while (running := wait(running, timeout=0.2).not_done) and time.monotonic() < deadline:
        stop_workers()  # A stage may have been just about to start.
    matrix.tracking.abandon()
