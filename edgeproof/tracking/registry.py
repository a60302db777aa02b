"""Artifacts that passed become versions in MLflow's model registry, once for the same bytes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from edgeproof.publish.card import CARD
from edgeproof.publish.figures import number
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import MANIFEST, Manifest
from edgeproof.tracking.connection import (
    artifact_root,
    explained,
    is_local,
    is_server,
    registry_uri,
)
from edgeproof.workspace import Workspace

logger = logging.getLogger(__name__)
CONTENT = "edgeproof.content"
COLLECTED = "edgeproof.collected"
FOLDER = "model"
ALIAS = "published"


class Registry:
    def __init__(self, client: MlflowClient, workspace: Workspace) -> None:
        self.client = client
        self.workspace = workspace
        self.uri = registry_uri(client.tracking_uri)
        # Databricks' and Azure's have no aliases, and may not search by tag.
        self.stock = is_local(self.uri) or is_server(self.uri)

    def register(
        self, run_id: str, folder: Path, manifest: Manifest, published: bool
    ) -> ModelVersion | None:
        """None if the registry takes no artifacts."""
        name = _name(manifest)
        content = _content(manifest)
        with explained(self.uri), self.workspace.lock(f"mlflow-{content}"):
            if not self._create_model(name):
                return None
            stored = [each for each in self._versions(name, content) if self._has_run(each)]
            version = next((each for each in stored if each.name == name), None)
            first = version or next(iter(stored), None)
            if first:
                run_id = str(first.run_id)
                source = str(first.source)
            else:
                source = f"{self.client.get_run(run_id).info.artifact_uri}/{FOLDER}"
            gone = [each for each in stored if each.run_id == run_id and COLLECTED in each.tags]
            if gone or not stored:
                self._store(run_id, folder, manifest)
            for each in gone:
                self.client.delete_model_version_tag(each.name, each.version, COLLECTED)
            with suppress(FileNotFoundError):  # Collection goes by last use.
                os.utime(copy_of(self.workspace, run_id))
            version = version or self._create_version(run_id, source, manifest)
            if published:
                self._mark(name, version.version)
            return version

    def follow(self, manifest: Manifest, removed: tuple[str, ...]) -> None:
        """Mark this artifact's version as published, and no version of the removed recipes."""
        if _is_unity_catalog(self.uri):
            return
        name = _name(manifest)
        content = _content(manifest)
        with self.workspace.lock(f"mlflow-{content}"):
            versions = [each for each in self._versions(name, content) if each.name == name]
            version = max(versions, key=self._has_run, default=None)
            self._mark(name, version.version if version else None)
        for recipe in removed:
            self._mark(f"{manifest.name}-{recipe}", None)
        if version and COLLECTED in version.tags:
            logger.warning(
                "`edgeproof gc` removed MLflow's copy of %s, version %s. "
                "A run that makes the same files stores it again.",
                name,
                version.version,
            )

    def _create_model(self, name: str) -> bool:
        if _is_unity_catalog(self.uri):
            _warn_once("Unity Catalog takes only MLflow models with a signature")
            return False
        try:
            self.client.create_registered_model(name)
        except MlflowException as error:
            if not self.stock and error.error_code in ("PERMISSION_DENIED", "FEATURE_DISABLED"):
                _warn_once("The model registry is turned off, or closed to this user")
                return False
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return True

    def _create_version(self, run_id: str, source: str, manifest: Manifest) -> ModelVersion:
        kl, size = (number(manifest.metrics.get(key)) for key in ("kl", "size_mb"))
        tags = {"context": str(manifest.context), "kl": kl, "size_mb": size}
        return self.client.create_model_version(
            _name(manifest),
            source,
            run_id,
            tags | {CONTENT: _content(manifest)},
            description=f"Context {manifest.context}, KL {kl}, {size} MB",
        )

    def _store(self, run_id: str, folder: Path, manifest: Manifest) -> None:
        """What the manifest does not list may hold the user's rows."""
        for name in (*manifest.files, MANIFEST):
            parent = PurePosixPath(FOLDER, name).parent
            self.client.log_artifact(run_id, str(folder / name), str(parent))

    def _versions(self, name: str, content: str) -> list[ModelVersion]:
        query = f"tags.`{CONTENT}` = '{content}'" if self.stock else f"name = '{name}'"
        found = self.client.search_model_versions(query)
        return [version for version in found if version.tags.get(CONTENT) == content]

    def _has_run(self, version: ModelVersion) -> bool:
        """`mlflow gc` removes a deleted run's files and leaves its versions."""
        with _if_it_exists():
            return bool(self.client.get_run(str(version.run_id)).info.lifecycle_stage == "active")
        return False

    def _mark(self, name: str, version: str | None) -> None:
        client = self.client
        with _if_it_exists():
            try:
                if version:
                    client.set_registered_model_alias(name, ALIAS, version)
                else:
                    client.delete_registered_model_alias(name, ALIAS)
            except MlflowException:
                if self.stock:
                    raise
                if version:
                    client.set_registered_model_tag(name, ALIAS, version)
                else:
                    client.delete_registered_model_tag(name, ALIAS)


def copy_of(workspace: Workspace, run_id: str) -> Path:
    """Where a run's model files are, if the workspace's own store has them."""
    return artifact_root(workspace) / run_id / "artifacts" / FOLDER


def _name(manifest: Manifest) -> str:
    return f"{manifest.name}-{manifest.recipe['name']}"


def _content(manifest: Manifest) -> str:
    """A changed gate rewrites the card and the manifest, and the model is the same model."""
    return fingerprint({path: file for path, file in manifest.files.items() if path != CARD})


def _is_unity_catalog(uri: str) -> bool:
    return uri.partition(":")[0] in ("databricks-uc", "uc")


@cache
def _warn_once(cause: str) -> None:
    logger.warning("%s, so runs are recorded without model versions or their files.", cause)


@contextmanager
def _if_it_exists() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
