"""A flow run in the caller's own process: quiet, and in the database by the time it returns."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import httpx
from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import State

from edgeproof.errors import EdgeproofError
from edgeproof.flows.matrix import Matrix, run_matrix
from edgeproof.flows.prefect_server import journal_of
from edgeproof.flows.servers import Server
from edgeproof.flows.summary import LAST_TASK

RECORD_SECONDS = 30


def run_attached(matrix: Matrix, server: Server | None) -> None:
    home = matrix.machine.workspace.root / "prefect"
    # The flow is pickled for Ray, so it must not refer to the server's process.
    journal = journal_of(home, server.child.process.pid) if server else None

    # Parameters are stored and have a size limit, so the plans stay out of them.
    @flow(name="edgeproof-run", flow_run_name=matrix.name, persist_result=False)
    def run(models: list[str], recipes: list[str]) -> State[Any]:
        if journal:
            with journal.open("a") as file:
                print(flow_run.id, file=file)
        return run_matrix(matrix)

    jobs = [item.job for item in matrix.planned]
    models, recipes = {job.name for job in jobs}, {job.recipe.name for job in jobs}
    settings: dict[Any, Any] = {"api.url": os.environ.get("PREFECT_API_URL")}
    if server:
        settings = {"api.url": f"{server.url}/api", "api.key": None, "home": home}
    with _quiet(), temporary_settings(settings), _explained(server):
        check_connection()
        try:
            state = run(sorted(models), sorted(recipes), return_state=True)
        finally:
            EventsWorker.drain_all(timeout=RECORD_SECONDS)
            APILogWorker.drain_all(timeout=RECORD_SECONDS)
        if len(matrix.finished) < len(jobs):
            raise EdgeproofError(f"The Prefect flow run did not finish: {state.message}")
        if server and state.state_details.flow_run_id:
            _await_records(state.state_details.flow_run_id)


def check_connection() -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise EdgeproofError(
                f"The Prefect server at {client.api_url.copy_with(userinfo=b'')} does not answer "
                f"({type(error).__name__}). Start it, or unset PREFECT_API_URL to run without one."
            )


def _await_records(run_id: UUID) -> None:
    """The server queues task states in memory, so it must not stop before it has written them."""
    run = FlowRunFilter.model_validate({"id": {"any_": [run_id]}})
    ended = {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}
    last = TaskRunFilter.model_validate({"name": {"any_": [LAST_TASK]}, "state": ended})
    deadline = time.monotonic() + RECORD_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            if client.read_task_runs(flow_run_filter=run, task_run_filter=last):
                return
            time.sleep(0.1)


@contextmanager
def _explained(server: Server | None) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        advice = "Start or mend it"
        if server:
            advice = f"If the disk is full, free some with `edgeproof gc`. See {server.child.log}"
        raise EdgeproofError(
            f"The Prefect server failed during the run ({type(error).__name__}). {advice}, "
            "and run again: finished stages are kept."
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Prefect's logs go to its server, and the caller reports the outcomes."""
    logger, internal = logging.getLogger("prefect"), logging.getLogger("prefect._internal")
    before = logger.propagate, logger.handlers, internal.handlers, logging.raiseExceptions
    logger.propagate = logging.raiseExceptions = False
    logger.handlers = internal.handlers = [logging.NullHandler()]
    try:
        yield
    finally:
        logger.propagate, logger.handlers, internal.handlers, logging.raiseExceptions = before
