"""A flow run in the caller's own process: quiet, and in the database by the time it returns."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.settings import temporary_settings

from edgeproof.errors import EdgeproofError
from edgeproof.flows import internals
from edgeproof.flows.job import Run
from edgeproof.flows.matrix import run_as_flow
from edgeproof.outcome import Outcome
from edgeproof.service.client import check_connection
from edgeproof.service.servers import OWNER, Server
from edgeproof.stages.matrix import Matrix
from edgeproof.tasks.show import LAST_TASK

RECORD_SECONDS = 30


def run_attached(matrix: Matrix, server: Server | None) -> list[Outcome]:
    run = Run(matrix)
    advice = "Start or mend it"
    settings: dict[Any, Any] = {"api.url": os.environ.get("PREFECT_API_URL")}
    if server:
        server.wait()
        home = matrix.machine.workspace.root / "prefect"
        settings = {"api.url": f"{server.url}/api", "api.key": None, "home": home}
        advice = f"If the disk is full, free some with `edgeproof gc`. See {server.child.log}"
    try:
        with _quiet(), temporary_settings(settings):
            check_connection()
            try:
                state = run_as_flow(run, OWNER)
            finally:
                internals.flush(RECORD_SECONDS)
            if len(run.ended) < len(matrix.planned):
                raise EdgeproofError(f"The Prefect flow run did not finish: {state.message}")
            if server:
                _await_records(state.state_details.flow_run_id)
    except httpx.HTTPError as error:
        raise EdgeproofError(
            f"The Prefect server failed during the run ({type(error).__name__}). {advice}, "
            "and run again: finished stages are kept."
        ) from None
    return run.outcomes


def _await_records(run_id: UUID | None) -> None:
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
def _quiet() -> Iterator[None]:
    """Prefect's logs go to its server, and the caller reports the outcomes."""
    logger = logging.getLogger("prefect")
    internal = logging.getLogger(internals.LOGGER)
    before = logger.propagate, logger.handlers, internal.handlers, logging.raiseExceptions
    logger.propagate = logging.raiseExceptions = False
    logger.handlers = internal.handlers = [logging.NullHandler()]
    try:
        yield
    finally:
        logger.propagate, logger.handlers, internal.handlers, logging.raiseExceptions = before
