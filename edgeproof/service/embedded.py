"""Run a matrix from this process, on the workspace's own Prefect server unless one is named."""

import atexit
import os
from contextlib import nullcontext

from edgeproof.outcome import Outcome
from edgeproof.service.profile import warn_if_ignored
from edgeproof.service.servers import Server, prefect_home, start_prefect
from edgeproof.stages.matrix import Matrix
from edgeproof.workspace import Workspace

_servers: dict[Workspace, Server] = {}


def run_here(matrix: Matrix) -> list[Outcome]:
    workspace = matrix.machine.workspace
    server = None if os.environ.get("PREFECT_API_URL") else _server_of(workspace)
    # The server starts while this process imports Prefect and MLflow.
    with prefect_home(workspace) if server else nullcontext():
        from edgeproof.service.attached import run_attached

    return run_attached(matrix, server)


def _server_of(workspace: Workspace) -> Server:
    if workspace not in _servers or not _servers[workspace].child.alive:
        warn_if_ignored()
        _stop()
        _servers[workspace] = start_prefect(workspace)
    return _servers[workspace]


@atexit.register
def _stop() -> None:
    while _servers:
        _servers.popitem()[1].child.stop()
