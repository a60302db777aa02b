"""Start a workspace's own servers on loopback, without importing them."""

import http.client
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from edgeproof.errors import EdgeproofError, InputError
from edgeproof.flows.tether import Tethered
from edgeproof.tracking.connection import artifact_root, tracking_uri
from edgeproof.workspace import Workspace

HOST = "127.0.0.1"
START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    health: str
    child: Tethered

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def wait(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.child.alive and time.monotonic() < deadline:
            connection = http.client.HTTPConnection(HOST, self.port, timeout=START_SECONDS)
            with closing(connection), suppress(OSError, http.client.HTTPException):
                connection.request("GET", self.health)
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.2)
        raise EdgeproofError(f"The {self.name} server did not start. See {self.child.log}.")


def listen(port: int, name: str) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError):
        raise InputError(
            f"Cannot listen on port {port} for {name}. Stop what is using it, or give another port."
        ) from None


def prefect_environment(workspace: Workspace) -> dict[str, str]:
    """This process's environment, less whatever would point Prefect away from the workspace."""
    elsewhere = (
        "PREFECT_API_",
        "PREFECT_PROFILE",
        "PREFECT_SERVER_API_",
        "PREFECT_SERVER_DATABASE",
    )
    kept = {name: value for name, value in os.environ.items() if not name.startswith(elsewhere)}
    return kept | {
        "EDGEPROOF_HOME": str(workspace.root),
        "PREFECT_HOME": str(workspace.folder("prefect")),
    }


@contextmanager
def prefect_home(workspace: Workspace) -> Iterator[None]:
    """For importing Prefect, which reads its profile and makes its home folder as it loads."""
    before, during = dict(os.environ), prefect_environment(workspace)
    changed = [name for name in before | during if before.get(name) != during.get(name)]

    def apply(values: Mapping[str, str]) -> None:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: values[name] for name in changed if name in values})

    apply(during)
    try:
        yield
    finally:
        apply(before)


def start_prefect(workspace: Workspace, listener: socket.socket, embedded: bool) -> Server:
    """An embedded server has no UI and no scheduler. Any number can share the database."""
    port = listener.getsockname()[1]
    environment = prefect_environment(workspace) | {
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_UI_ENABLED": str(not embedded),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(workspace.root / "prefect" / "ui"),
        # By default any web page that the user opens could call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",
    }
    with listener:
        child = Tethered(
            "edgeproof.flows.prefect_server",
            [listener.fileno(), "embedded" if embedded else "full"],
            environment,
            workspace.folder("logs") / "prefect.log",
            [listener.fileno()],
        )
    return Server("Prefect", port, "/api/health", child)


def start_mlflow(workspace: Workspace, port: int) -> Server:
    from edgeproof.tracking.runs import Tracker

    with listen(port, "MLflow") as listener:
        port = listener.getsockname()[1]
    Tracker(workspace)  # Makes the database, under the lock that runs take to do the same.
    # In the environment, since a database's URI can hold a password.
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(workspace),
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": str(artifact_root(workspace)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    arguments = ["--host", HOST, "--port", port, "--workers", 1, "--no-serve-artifacts"]
    log = workspace.folder("logs") / "mlflow.log"
    child = Tethered("edgeproof.flows.mlflow_server", arguments, environment, log)
    return Server("MLflow", port, "/health", child)
