"""Artifacts that passed become versions in MLflow's model registry, once for the same bytes."""

from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from edgeproof.publish.card import CARD
from edgeproof.publish.figures import number
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import Manifest
from edgeproof.workspace import Workspace

CONTENT = "edgeproof.content"
FOLDER = "model"


def register(
    client: MlflowClient, workspace: Workspace, run_id: str, folder: Path, manifest: Manifest
) -> ModelVersion:
    name = f"{manifest.name}-{manifest.recipe['name']}"
    # A changed gate rewrites the card and the manifest, and the model is the same model.
    content = fingerprint({path: file for path, file in manifest.files.items() if path != CARD})
    with workspace.lock(f"mlflow-{content}"):
        versions = client.search_model_versions(f"tags.`{CONTENT}` = '{content}'")
        stored = [version for version in versions if _has_files(client, version)]
        for version in stored:
            if version.name == name:
                return version
        if stored:
            run_id, source = str(stored[0].run_id), str(stored[0].source)
        else:
            client.log_artifacts(run_id, str(folder), FOLDER)
            source = f"{client.get_run(run_id).info.artifact_uri}/{FOLDER}"
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        kl, size = (number(manifest.metrics.get(key)) for key in ("kl", "size_mb"))
        tags = {"context": str(manifest.context), "kl": kl, "size_mb": size, CONTENT: content}
        about = f"Context {manifest.context}, KL {kl}, {size} MB"
        return client.create_model_version(name, source, run_id, tags, description=about)


def _has_files(client: MlflowClient, version: ModelVersion) -> bool:
    """`mlflow gc` removes a deleted run's files and leaves its versions."""
    try:
        return bool(client.get_run(str(version.run_id)).info.lifecycle_stage == "active")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
