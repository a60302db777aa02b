"""Start a workspace's own servers on loopback, without importing them."""

import http.client
import os
import socket
from dataclasses import dataclass

from edgeproof.errors import EdgeproofError, InputError
from edgeproof.flows.tether import Tethered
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
        """The socket was listening before the child began, so one request waits out its start."""
        connection = http.client.HTTPConnection(HOST, self.port, timeout=START_SECONDS)
        try:
            connection.request("GET", self.health)
            ready = connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            ready = False
        finally:
            connection.close()
        if not ready:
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
