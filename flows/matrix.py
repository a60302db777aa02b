"""The body of every flow: fan out over models and recipes, collect, report."""

import time
from contextlib import ExitStack, suppress
from contextvars import copy_context
from multiprocessing.pool import ThreadPool
from typing import Any

from prefect import flow, get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.runtime import flow_run
from prefect.states import State

from edgeproof.errors import EdgeproofError
from edgeproof.flows.cluster import Cluster
from edgeproof.flows.job import Run, run_job
from edgeproof.flows.sweep import finish_sweep
from edgeproof.outcome import Outcome
from edgeproof.stages.execute import CHILDREN
from edgeproof.stages.machine import warn
from edgeproof.tasks import show
from edgeproof.tasks.track import compare

SPARE_THREADS = 2
"""For the jobs that publish and track while others convert."""
RAY_THREADS = 64
STOP_SECONDS = 5


def run_as_flow(run: Run, version: str) -> State[Any]:
    title = run.matrix.title
    jobs = run.matrix.jobs

    # Parameters are stored and have a size limit, so the plans stay out of them.
    @flow(name="edgeproof-run", version=version, flow_run_name=title, persist_result=False)
    def here(models: list[str], recipes: list[str]) -> State[Any]:
        return run_matrix(run)

    models = sorted({job.name for job in jobs})
    recipes = sorted({job.recipe.name for job in jobs})
    return here(models, recipes, return_state=True)


def run_matrix(run: Run) -> State[Any]:
    """Run every job inside the current flow run. Its state is Failed unless all of them passed."""
    matrix = run.matrix
    threads = run.matrix.machine.capacity.parallel + SPARE_THREADS
    tags = {"prefect.flow_run_id": str(flow_run.id), "prefect.flow_run": str(flow_run.name)}
    warn(matrix.planned, get_run_logger().warning)
    with matrix.machine.workspace.in_use(), ExitStack() as stack:
        try:
            run.parent = "" if run.outage else run.tracker.start(matrix.title, tags)
        except EdgeproofError as error:
            run.outage = error
        try:
            if matrix.pipeline.ray:
                cluster = Cluster(matrix.pipeline.ray, matrix.machine)
                cluster.connect(matrix.uncached.values(), stack)
                run.on_cluster = cluster.convert
                threads = RAY_THREADS
            _fan_out(run, threads)
            if matrix.points:
                finish_sweep(run)
                get_run_logger().info("%s", show.sweep_lines(run.outcomes))
            _compare(run)
        except BaseException as stop:
            if run.parent:
                with suppress(EdgeproofError):  # The reason for stopping is the one to report.
                    run.tracker.abandon(run.parent)
            if not isinstance(stop, Exception):  # Ctrl-C, or a cancellation.
                _show(run)
            raise
    _show(run)
    return show.state(run.outcomes)


def _fan_out(run: Run, threads: int) -> None:
    jobs = run.matrix.jobs
    machine = run.matrix.machine
    context = copy_context()

    def start(index: int) -> Outcome:
        try:
            machine.check_running("this job started")
            context.copy().run(run_job, run, index, jobs[index])
        except BaseException as error:  # Such as Prefect's, which would end the pool's thread.
            if not run.outcomes[index].result().reason:
                run.outcomes[index] = run.outcomes[index].failed(error)
        if machine.stopping.is_set() and run.outcomes[index].status == "error":
            run.cut_short.add(index)
        run.ended.add(index)
        return run.outcomes[index]

    bar: Any = create_progress_artifact(0, description=f"0 of {len(jobs)} jobs")
    cached_first = sorted(range(len(jobs)), key=run.matrix.uncached.__contains__)
    shown = 0.0
    # Prefect's own pool joins its threads on the way out, so Ctrl-C would wait for a whole upload.
    with ThreadPool(threads) as pool:
        try:
            for done, outcome in enumerate(pool.imap_unordered(start, cached_first), 1):
                get_run_logger().info("%s", show.line(outcome))
                if done == len(jobs) or time.monotonic() - shown > 1:
                    shown = time.monotonic()
                    text = f"{done} of {len(jobs)} jobs"
                    update_progress_artifact(bar, 100 * done / len(jobs), text)
        except BaseException:
            machine.stopping.set()
            deadline = time.monotonic() + STOP_SECONDS
            while len(run.ended) < len(jobs) and time.monotonic() < deadline:
                CHILDREN.stop()  # Again and again, since a stage may be just about to start.
                time.sleep(0.2)
            raise


def _compare(run: Run) -> None:
    try:
        if run.parent:
            compare(run.outcomes, run.tracker, run.parent)
    except EdgeproofError as error:
        run.outcomes = [each if each.error else each.failed(error) for each in run.outcomes]


def _show(run: Run) -> None:
    def link(run_id: str | None) -> str | None:
        return run.tracker.report_url(run_id) if run_id else None

    finished = run.ended - run.cut_short
    rows = [
        show.Row(outcome, link(run.children.get(index)), cancelled=index not in finished)
        for index, outcome in enumerate(run.outcomes)
    ]
    show.show(rows, link(run.parent))
