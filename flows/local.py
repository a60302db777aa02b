"""Run a pipeline from this process, on the workspace's own Prefect server unless one is named."""

import atexit
import os
from collections.abc import Callable
from contextlib import nullcontext

from edgeproof.config.pipeline import Job, Pipeline
from edgeproof.flows.servers import Server, listen, prefect_home, start_prefect
from edgeproof.records.outcome import Outcome
from edgeproof.stages.plan import JobPlan
from edgeproof.workspace import Workspace

_embedded: dict[Workspace, Server] = {}


def run_pipeline(
    pipeline: Pipeline,
    planned: list[JobPlan | Outcome],
    on_stage: Callable[[Job, str], None] | None = None,
) -> list[Outcome]:
    """Convert, check, publish and track. The outcomes are in the order of `planned`."""
    workspace = Workspace.open()
    server = None if os.environ.get("PREFECT_API_URL") else _embedded_server(workspace)
    # The server starts while this process imports Prefect and MLflow.
    with prefect_home(workspace) if server else nullcontext():
        from edgeproof.flows.attached import run_attached
        from edgeproof.flows.matrix import Matrix

    matrix = Matrix(pipeline, planned, on_stage)
    if server:
        server.wait()
    run_attached(matrix, server)
    return matrix.outcomes


def _embedded_server(workspace: Workspace) -> Server:
    server = _embedded.get(workspace)
    if server is None or not server.child.alive:
        _stop_embedded()
        server = _embedded[workspace] = start_prefect(
            workspace, listen(0, "Prefect"), embedded=True
        )
    return server


@atexit.register
def _stop_embedded() -> None:
    while _embedded:
        _embedded.popitem()[1].child.stop()
