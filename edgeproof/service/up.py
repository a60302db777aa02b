"""Serve a pipeline on loopback until Ctrl-C or SIGTERM."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import Timeout

from edgeproof.config.pipeline import Pipeline
from edgeproof.config.served import allowing
from edgeproof.errors import EdgeproofError, InputError
from edgeproof.process.subprocesses import start_module
from edgeproof.publish.release import check_targets
from edgeproof.service.servers import prefect_environment, start_mlflow, start_prefect
from edgeproof.text.redact import without_credentials
from edgeproof.tracking.connection import is_local, is_server, tracking_uri
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace

GRACE_SECONDS = 45
"""Prefect gives a cancelled flow 30 seconds."""


def up(pipeline: Pipeline, prefect_port: int, mlflow_port: int | None) -> None:
    workspace = Workspace.open()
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
        for together in pipeline.jobs_published_together():
            check_targets(together)

        prefect = start_prefect(workspace, prefect_port, embedded=False)
        stack.callback(prefect.child.stop)
        servers = [prefect]
        mlflow_url = without_credentials(tracking_uri(workspace))
        try:  # It makes the database, under the lock that runs take to do the same.
            page = Tracker(workspace).runs_page
        except EdgeproofError:
            if is_local(mlflow_url):
                raise
            page = ""  # The user's own server may be back by the first run.
        if is_local(mlflow_url):
            mlflow = start_mlflow(workspace, mlflow_port)
            servers.append(mlflow)
            stack.callback(mlflow.child.stop)
            mlflow_url = mlflow.url
        for server in servers:
            server.wait()

        links = {"PREFECT_API_URL": f"{prefect.url}/api"}
        if is_server(mlflow_url):  # A cloud's URI is no web address.
            links["EDGEPROOF_MLFLOW_UI"] = mlflow_url
            mlflow_url = f"{mlflow_url.rstrip('/')}/{page}"
        environment = prefect_environment(workspace) | links | allowing(pipeline)
        log = workspace.folder("logs") / "runner.log"
        settings = workspace.folder("prefect") / "pipeline.json"
        pipeline.write(settings)
        reader, writer = os.pipe()
        # Holding the servers' pipes keeps them up until the runner has cancelled its runs.
        pipes = [writer, *(server.child.pipe.fileno() for server in servers)]
        with open(reader, "rb") as ready:
            with open(writer, "wb"):
                command = [f"{__package__}.runner", settings, writer]
                runner = start_module(command, log, environment, GRACE_SECONDS, pipes, Path.cwd())
            stack.callback(runner.stop)
            if not ready.read(1):
                raise EdgeproofError(f"The runner did not start. See {log}.")

        when = f"on the schedule {pipeline.schedule} (UTC)" if pipeline.schedule else "when asked"
        print(f"Prefect  {prefect.url}\nMLflow   {mlflow_url}")
        print(f"{pipeline.name} runs {when}. Ctrl-C stops everything.", flush=True)
        parts = {server.name: server.child for server in servers} | {"The runner": runner}
        while all(child.alive for child in parts.values()):
            time.sleep(0.5)
        name = next(name for name, child in parts.items() if not child.alive)
        raise EdgeproofError(f"{name} has stopped. See {parts[name].log}, and start again.")
