"""The model files that were logged into the workspace's own artifact store, for collection."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from edgeproof.errors import EdgeproofError
from edgeproof.records.manifest import MANIFEST, read_manifest
from edgeproof.tracking.connection import (
    artifact_root,
    connect,
    explained,
    has_store,
    is_local,
    tracking_uri,
)
from edgeproof.workspace import Workspace, files_in

if TYPE_CHECKING:
    from mlflow import MlflowClient

logger = logging.getLogger(__name__)


def copies(workspace: Workspace) -> dict[Path, Callable[[], bool]]:
    """Each copy's folder, and a call that frees it unless it is needed."""
    uri = tracking_uri(workspace)
    logged = list(artifact_root(workspace).glob(f"*/artifacts/*/{MANIFEST}"))
    if not (logged and is_local(uri) and has_store(workspace)):
        return {}
    from edgeproof.tracking.registry import CONTENT, copy_of

    found: dict[Path, Callable[[], bool]] = {}
    with _or_warning(uri), workspace.lock("mlflow"):
        client = connect(uri)
        for folder in (path.parent for path in logged):
            run_id = folder.parents[1].name
            if folder != copy_of(workspace, run_id):
                continue
            for version in client.search_model_versions(f"run_id = '{run_id}'"):
                content = version.tags.get(CONTENT)
                if content:
                    found[folder] = partial(_free, client, workspace, run_id, content)
    return found


def _free(client: "MlflowClient", workspace: Workspace, run_id: str, content: str) -> bool:
    from edgeproof.tracking.registry import COLLECTED, CONTENT, copy_of

    folder = copy_of(workspace, run_id)
    with _or_warning(client.tracking_uri), workspace.lock(f"mlflow-{content}"):
        found = client.search_model_versions(f"run_id = '{run_id}'")
        # A search leaves aliases out.
        versions = [client.get_model_version(each.name, each.version) for each in found]
        if client.get_run(run_id).info.status == "RUNNING" or any(
            each.aliases
            or each.current_stage in ("Staging", "Production")
            or CONTENT not in each.tags
            for each in versions
        ):
            return False
        listed = read_manifest(folder).files
        # The mark comes first and the manifest goes last, so a killed collection can be finished.
        for each in versions:
            client.set_model_version_tag(each.name, each.version, COLLECTED, "true")
        for name, path in files_in(folder).items():
            if name in listed:
                path.unlink()
        (folder / MANIFEST).unlink()
        for path in sorted([folder, *folder.rglob("*/")], reverse=True):
            with suppress(OSError):  # It holds somebody else's file.
                path.rmdir()
        return True
    return False


@contextmanager
def _or_warning(uri: str) -> Iterator[None]:
    """The rest of the workspace is still collected: a full disk may be what stops MLflow."""
    try:
        with explained(uri):
            yield
    except EdgeproofError as error:
        logger.warning("Model files in MLflow were left. %s", error)
