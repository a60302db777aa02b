"""Run a pipeline from this process, on the workspace's own Prefect server unless one is named."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from edgeproof.config.pipeline import Job, Pipeline
from edgeproof.flows.servers import Server, listen, prefect_environment, start_prefect
from edgeproof.outcome import Outcome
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
    # Prefect reads its home and profile as it is imported, which the server does meanwhile too.
    with _environment(prefect_environment(workspace) if server else dict(os.environ)):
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


@contextmanager
def _environment(wanted: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    changed = {name for name in before | dict(wanted) if before.get(name) != wanted.get(name)}

    def apply(values: Mapping[str, str]) -> None:
        for name in changed:
            if name in values:
                os.environ[name] = values[name]
            else:
                del os.environ[name]

    apply(wanted)
    try:
        yield
    finally:
        apply(before)
