"""Where runs are stored, and a client that reaches them or says quickly why it cannot."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from edgeproof.errors import EdgeproofError
from edgeproof.text.names import printable
from edgeproof.text.redact import redact
from edgeproof.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

# MLflow reads these only from the environment. Its own retries last four minutes for each call.
DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
PROBE_SECONDS = 8


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{_database(workspace)}"


def registry_uri(tracking: str) -> str:
    """On Databricks, MLflow's own default is Unity Catalog, which takes no artifact of ours."""
    return os.environ.get("MLFLOW_REGISTRY_URI") or tracking


def has_store(workspace: Workspace) -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or _database(workspace).exists()


def artifact_root(workspace: Workspace) -> Path:
    return workspace.folder("mlflow/artifacts")


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_local(uri: str) -> bool:
    """A database or a folder, which has no UI and no place for artifacts of its own."""
    scheme = re.split("[+:]", uri)[0] if ":" in uri else "file"
    return scheme in ("file", "sqlite", *DATABASE_PORTS) and not uri.startswith("databricks")


def connect(uri: str) -> "MlflowClient":
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    if "MLFLOW_LOGGING_LEVEL" not in os.environ:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # It raises them too.
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)  # A warning per retry.
    for each in dict.fromkeys([uri, registry_uri(uri)]):
        _probe(each)
    return MlflowClient(tracking_uri=uri, registry_uri=registry_uri(uri))


@contextmanager
def explained(uri: str) -> Iterator[None]:
    try:
        yield
    except EdgeproofError:
        raise
    # MLflow lets through the errors of requests, SQLAlchemy and each artifact store's client.
    except Exception as error:
        cause = printable(redact(str(error)))[:400]
        raise _failure(uri, f"failed: {cause}") from None


def _database(workspace: Workspace) -> Path:
    return workspace.folder("mlflow") / "mlflow.db"


def _probe(uri: str) -> None:
    from mlflow.exceptions import MlflowException
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    try:
        parts = urlsplit(uri)
        port = DATABASE_PORTS.get(parts.scheme.partition("+")[0])
        if is_server(uri):
            credentials = get_default_host_creds(uri)
            http_request(credentials, "/health", "GET", max_retries=0, timeout=PROBE_SECONDS)
        elif port and parts.hostname:
            socket.create_connection((parts.hostname, parts.port or port), PROBE_SECONDS).close()
    except (MlflowException, OSError, ValueError):
        raise _failure(uri, "cannot be reached") from None


def _failure(uri: str, fault: str) -> EdgeproofError:
    advice = "Check the workspace's free space and permissions, and run again."
    if os.environ.get("MLFLOW_TRACKING_URI") == uri:
        advice = "Start or mend it and run again, or unset MLFLOW_TRACKING_URI to record locally."
    elif os.environ.get("MLFLOW_REGISTRY_URI") == uri:
        advice = "Start or mend it and run again, or unset MLFLOW_REGISTRY_URI."
    shown = redact(re.sub(r"://(?!/).*@", "://", uri))  # The password may hold a stray slash.
    return EdgeproofError(f"MLflow at {shown} {fault.rstrip('.')}. {advice}")
