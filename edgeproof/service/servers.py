"""Start a workspace's own servers on loopback, without importing them."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from uuid import uuid4

import httpx

from edgeproof.errors import EdgeproofError, InputError
from edgeproof.process.subprocesses import Subprocess, start_module
from edgeproof.tracking.connection import artifact_root, is_local, registry_uri, tracking_uri
from edgeproof.workspace import Workspace

HOST = "127.0.0.1"
START_SECONDS = 600
GRACE_SECONDS = 10
MLFLOW_PORT = 5000
OWNER = uuid4().hex
"""The version of this process's flow runs, by which its server finds them if it is killed."""
ELSEWHERE = ("PREFECT_API_", "PREFECT_PROFILE", "PREFECT_SERVER_API_", "PREFECT_SERVER_DATABASE")
"""The variables that would point Prefect away from the workspace."""


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    health: str
    child: Subprocess

    def wait(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        with httpx.Client(timeout=START_SECONDS, trust_env=False) as client:
            while self.child.alive and time.monotonic() < deadline:
                with suppress(httpx.HTTPError):
                    if client.get(self.url + self.health).is_success:
                        return
                time.sleep(0.2)
        raise EdgeproofError(f"The {self.name} server did not start. See {self.child.log}.")


def prefect_environment(workspace: Workspace) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ELSEWHERE)}
    home = workspace.folder("prefect")
    return kept | {"EDGEPROOF_HOME": str(workspace.root), "PREFECT_HOME": str(home)}


@contextmanager
def prefect_home(workspace: Workspace) -> Iterator[None]:
    """For importing Prefect, which reads its profile and makes its home folder as it loads."""
    names = [name for name in os.environ if name.startswith((*ELSEWHERE, "PREFECT_HOME"))]
    hidden = {name: os.environ.pop(name) for name in names}
    os.environ["PREFECT_HOME"] = str(workspace.folder("prefect"))
    try:
        yield
    finally:
        del os.environ["PREFECT_HOME"]
        os.environ.update(hidden)


def start_prefect(workspace: Workspace, port: int = 0, embedded: bool = True) -> Server:
    """An embedded server has no UI and no scheduler. Any number can share the database."""
    with _listen(port, "Prefect") as listener:
        url = f"http://{HOST}:{listener.getsockname()[1]}"
        environment = prefect_environment(workspace) | {
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            "PREFECT_SERVER_UI_ENABLED": str(not embedded),
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(workspace.root / "prefect" / "ui"),
            # By default any web page that the user opens could call the API.
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url,
        }
        command = [f"{__package__}.prefect_server", listener.fileno(), OWNER if embedded else ""]
        log = workspace.folder("logs") / "prefect.log"
        child = start_module(command, log, environment, GRACE_SECONDS, [listener.fileno()])
    return Server("Prefect", url, "/api/health", child)


def start_mlflow(workspace: Workspace, port: int | None) -> Server:
    try:
        listener = _listen(MLFLOW_PORT if port is None else port, "MLflow")
    except InputError:
        if port is not None:
            raise
        listener = _listen(0, "MLflow")  # On a Mac, AirPlay holds the default.
    with listener:
        port = listener.getsockname()[1]
    # In the environment, since a database's URI can hold a password.
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(workspace),
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": str(artifact_root(workspace)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    registry = registry_uri(tracking_uri(workspace))
    if is_local(registry):
        environment["MLFLOW_REGISTRY_STORE_URI"] = registry
    options = ["--host", HOST, "--port", port, "--workers", 1, "--no-serve-artifacts"]
    log = workspace.folder("logs") / "mlflow.log"
    child = start_module(["mlflow", "server", *options], log, environment, grace_seconds=0)
    return Server("MLflow", f"http://{HOST}:{port}", "/health", child)


def _listen(port: int, name: str) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError):
        raise InputError(
            f"Cannot listen on port {port} for {name}. Stop what is using it, or give another port."
        ) from None
