"""Against a real MLflow server, which keeps the artifacts itself."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from edgeproof.errors import EdgeproofError
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace
from tests.artifacts import artifact, contents, outcome
from tests.servers import Reply, free_ports, proxy


@pytest.fixture
def server(tmp_path, monkeypatch):
    (port,), folder = free_ports(1), tmp_path / "server"
    folder.mkdir()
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
        with proxy(f"http://127.0.0.1:{port}") as traffic:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", traffic.endpoint.replace("//", "//me:pw123@"))
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
            monkeypatch.delenv("EDGEPROOF_MLFLOW_UI", raising=False)
            yield traffic
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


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
    assert tracker.url(run) == f"{server.endpoint}/#/experiments/{tracker.experiment}/runs/{run}"
    version = tracker.client.get_model_version_by_alias("tiny-xnnpack-8da8w", "published")
    fetched = tracker.client.download_artifacts(version.run_id, "model", str(tmp_path))
    assert contents(Path(fetched)) == contents(made.folder)
    output = capfd.readouterr()
    assert output.out == ""
    assert "pw123" not in output.err
