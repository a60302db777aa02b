"""Against a real MLflow server, which keeps the artifacts itself."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
from mlflow import MlflowClient
from mlflow.store.model_registry.rest_store import RestStore as Models
from mlflow.store.tracking.rest_store import RestStore as Runs
from mlflow.tracking._model_registry.utils import _get_store_registry
from mlflow.tracking._tracking_service.utils import _tracking_store_registry
from mlflow.utils.rest_utils import MlflowHostCreds
from tenacity import Retrying, stop_after_delay, wait_fixed

from edgeproof.config.target import Target
from edgeproof.errors import EdgeproofError
from edgeproof.publish.release import publish, rollback
from edgeproof.tracking.aliases import follow
from edgeproof.tracking.connection import is_local
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace
from tests.artifacts import artifact, contents, outcome
from tests.servers import Reply, free_ports, proxy
from tests.tracking.recording import record, versions_of


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    (port,), folder = free_ports(1), tmp_path_factory.mktemp("server")
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options, *store],
        cwd=folder,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        patiently = Retrying(stop=stop_after_delay(240), wait=wait_fixed(0.3), reraise=True)
        patiently(urlopen, f"http://127.0.0.1:{port}/health").close()
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def server(address, monkeypatch):
    with proxy(address) as traffic:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", traffic.endpoint.replace("//", "//me:pw123@"))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        monkeypatch.delenv("EDGEPROOF_MLFLOW_UI", raising=False)
        yield traffic


@pytest.fixture
def cloud(server, address, tmp_path, monkeypatch):
    """The server, as Databricks and Azure ML: no search by tag, no aliases, and its own storage."""

    def answer(request, then):
        if "model-versions/search" in request.path and "tags" in request.target:
            return refusal(400, "INVALID_PARAMETER_VALUE")
        return Reply(404) if request.path.endswith("/alias") else then()

    server.intercept = answer
    MlflowClient(address).create_experiment(tmp_path.name, (tmp_path / "storage").as_uri())
    for name, value in {
        "MLFLOW_TRACKING_URI": "databricks",
        "MLFLOW_EXPERIMENT_NAME": tmp_path.name,
        "MLFLOW_ENABLE_DB_SDK": "false",
        "DATABRICKS_HOST": server.endpoint,
        "DATABRICKS_TOKEN": "a-stand-in-token",
        "EDGEPROOF_HOME": str(tmp_path / "workspace"),
    }.items():
        monkeypatch.setenv(name, value)
    # As Azure's plugin registers itself.
    for stores, store in [(_tracking_store_registry, Runs), (_get_store_registry(), Models)]:
        monkeypatch.setitem(
            stores._registry,
            "azureml",
            lambda store=store, **_: store(lambda: MlflowHostCreds(server.endpoint)),
        )
    return server


def refusal(status, code):
    return Reply(status, json.dumps({"error_code": code, "message": "No."}).encode())


def test_a_job_is_recorded_after_an_outage_and_uploaded_once(server, tmp_path, capfd):
    tracker = Tracker(Workspace(tmp_path / "workspace"))
    made = outcome(artifact(tmp_path / "artifact"), published=("s3://models/tiny",))
    parent = tracker.start("nightly", {})
    run = tracker.start_job(parent, made.job)

    server.intercept = lambda *_: Reply(503)
    with pytest.raises(EdgeproofError, match=f"MLflow at {server.endpoint} failed") as caught:
        tracker.finish_job(run, made)
    assert "pw123" not in str(caught.value)

    server.intercept = None
    tracker.finish_job(run, made)
    tracker.finish_job(tracker.start_job(parent, made.job), made.but(cached=True))
    tracker.finish(parent, [made])
    assert sum(request.path.endswith("model/model.pte") for request in server.requests) == 1
    assert tracker.client.get_run(parent).info.status == "FINISHED"
    assert tracker.report_url(run).startswith(
        f"{server.endpoint}/#/experiments/{tracker.experiment}/runs/{run}/"
    )
    version = tracker.client.get_model_version_by_alias("tiny-xnnpack-8da8w", "published")
    fetched = tracker.client.download_artifacts(version.run_id, "model", str(tmp_path))
    assert contents(Path(fetched)) == contents(made.folder)
    output = capfd.readouterr()
    assert output.out == ""
    assert "pw123" not in output.err


def test_versions_go_to_a_registry_of_their_own(server, address, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{tmp_path}/registry.db")
    tracker = Tracker(Workspace(tmp_path / "workspace"))
    record(tracker, outcome(artifact(tmp_path / "a", name="apart", weights=1)))
    query = "name = 'apart-xnnpack-8da8w'"
    assert len(MlflowClient(address).search_model_versions(query)) == 1
    assert not MlflowClient(address, address).search_model_versions(query)

    monkeypatch.setenv("MLFLOW_REGISTRY_URI", down := f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(EdgeproofError, match=f"{down} cannot be reached.*MLFLOW_REGISTRY_URI"):
        Tracker(tracker.workspace)


@pytest.mark.parametrize("uri", ["databricks", "azureml://region/workspace"])
def test_a_registry_without_aliases_gets_a_tag(uri, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    tracker, target = Tracker(Workspace.open()), Target(to=str(tmp_path / "live"))
    old, new, unknown = (artifact(tmp_path / str(n), name=uri[:5], weights=n) for n in range(3))
    name = f"{uri[:5]}-xnnpack-8da8w"

    def marked():
        return tracker.client.get_registered_model(name).tags.get("published")

    for folder in (old, new, new):
        publish(folder, target)
        made = outcome(folder)
        record(tracker, made)
        tracker.registry.register("", folder, made.manifest, published=True)
    assert (len(versions_of(tracker, name)), marked()) == (2, "2")
    follow(rollback(target))
    assert marked() == "1"
    follow(publish(unknown, target))
    assert marked() is None

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"new at {uri}")
    experiment = tracker.client.get_experiment(Tracker(tracker.workspace).experiment)
    assert experiment.artifact_location.startswith("mlflow-artifacts:")


@pytest.mark.parametrize(
    ("registry", "cause"), [("databricks-uc", "Unity Catalog"), ("databricks", "turned off")]
)
def test_a_registry_that_takes_no_artifacts_fails_no_job(
    registry, cause, cloud, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    cloud.intercept = lambda request, then: (
        refusal(403, "PERMISSION_DENIED") if "model" in request.path else then()
    )
    made = outcome(artifact(tmp_path / "a"))
    runs = record(Tracker(Workspace.open()), made, made)
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert caplog.text.count(cause) == 1


def test_only_a_database_or_a_folder_is_local():
    local = ["sqlite:////a b/m.db", "postgresql+psycopg2://h/d", "file:///runs", "./runs", "mlruns"]
    arn = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/models"
    remote = ["https://h", "databricks", "databricks://me", "databricks-uc", "azureml://h/w", arn]
    assert list(filter(is_local, local + remote)) == local
