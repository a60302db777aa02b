"""`edgeproof up` and `edgeproof deploy`."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import Timeout

from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import EdgeproofError, InputError
from edgeproof.flows import servers
from edgeproof.flows.tether import Tethered
from edgeproof.publish.release import check_targets
from edgeproof.text.redact import without_credentials
from edgeproof.tracking.connection import is_server, tracking_uri
from edgeproof.workspace import Workspace


def up(path: Path, prefect_port: int = 4200, mlflow_port: int = 5000) -> None:
    """Serve a pipeline on loopback until Ctrl-C or SIGTERM."""
    pipeline, workspace = document.read(path, Pipeline), Workspace.open()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for stop in (signal.SIGINT, signal.SIGTERM):  # A shell's background jobs ignore SIGINT.
            stack.callback(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        try:
            stack.enter_context(workspace.lock("service").acquire(blocking=False))
        except Timeout:
            raise InputError(
                f"`edgeproof up` is already running in {workspace.root}. "
                "Stop it, or set EDGEPROOF_HOME to another folder."
            ) from None
        check_targets(pipeline.jobs())
        with servers.prefect_home(workspace):
            from edgeproof.flows.deployments import deployments

            deployments(pipeline)  # Refuses a bad schedule before anything starts.

        listener = stack.enter_context(servers.listen(prefect_port, "Prefect"))
        prefect = servers.start_prefect(workspace, listener, embedded=False)
        stack.callback(prefect.child.stop)
        running, mlflow_url = [prefect], without_credentials(tracking_uri(workspace))
        if not is_server(mlflow_url):
            running.append(servers.start_mlflow(workspace, mlflow_port))
            stack.callback(running[-1].child.stop)
            mlflow_url = running[-1].url
        for server in running:
            server.wait()
        links = {"PREFECT_API_URL": f"{prefect.url}/api", "EDGEPROOF_MLFLOW_UI": mlflow_url}
        runner = _start_runner(pipeline, workspace, links, running, stack)

        when = f"on the schedule {pipeline.schedule} (UTC)" if pipeline.schedule else "when asked"
        print(f"Prefect  {prefect.url}\nMLflow   {mlflow_url}")
        print(f"{pipeline.name} runs {when}. Ctrl-C stops everything.", flush=True)
        parts = {server.name: server.child for server in running} | {"The runner": runner}
        while True:
            for name, child in parts.items():
                if not child.alive:
                    raise EdgeproofError(f"{name} has stopped. See {child.log}, and start again.")
            time.sleep(0.5)


def deploy(path: Path, work_pool: str) -> None:
    """Register a pipeline on the work pool of the server that Prefect's settings name."""
    pipeline = document.read(path, Pipeline)
    from edgeproof.flows.deployments import register

    for name in register(pipeline, work_pool):
        print(f"Deployed {name}")
    print(f"Run them with `prefect worker start --pool {work_pool}`.")


def _start_runner(
    pipeline: Pipeline,
    workspace: Workspace,
    links: dict[str, str],
    running: list[servers.Server],
    stack: ExitStack,
) -> Tethered:
    settings = workspace.folder("prefect") / "pipeline.json"
    pipeline.write(settings)
    reader, writer = os.pipe()
    with open(reader, "rb") as ready:
        with open(writer, "wb"):
            runner = Tethered(
                "edgeproof.flows.runner",
                [settings, writer],
                servers.prefect_environment(workspace) | links,
                workspace.folder("logs") / "runner.log",
                # Holding the servers' pipes keeps them up until its runs have been cancelled.
                [writer, *(server.child.pipe for server in running)],
                cwd=Path.cwd(),
            )
        stack.callback(runner.stop)
        if not ready.read(1):
            raise EdgeproofError(f"The runner did not start. See {runner.log}.")
    return runner
