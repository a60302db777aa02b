import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import EdgeproofError
from edgeproof.outcome import Advice, Outcome
from edgeproof.tracking.connection import artifact_root
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace
from tests.artifacts import ATTEMPTS, artifact, contents, outcome
from tests.servers import free_ports
from tests.tracking.recording import files_of, record, versions_of


@pytest.fixture(scope="module")
def tracker(tmp_path_factory):
    return Tracker(Workspace(tmp_path_factory.mktemp("a workspace é")))


def test_every_kind_of_outcome_is_recorded(tracker, tmp_path, capfd):
    good = outcome(artifact(tmp_path / "good", name="kinds"))
    bad = outcome(artifact(tmp_path / "bad", "xnnpack-8da4w", name="kinds", kl=2.8, passed=False))
    broken = Outcome(job=good.job, error="Out of memory.")
    parent, passed, failed, errored = record(tracker, good, bad, broken)

    assert [run.info.status for run in (parent, passed, failed, errored)] == [
        "FAILED",
        "FINISHED",
        "FAILED",
        "FAILED",
    ]
    assert parent.data.metrics == {"passed": 1, "failed": 1, "error": 1}
    assert passed.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert passed.data.params["recipe.bits"] == "8"
    assert passed.data.params["gates.max_kl"] == "0.05"
    assert passed.data.metrics["export_peak_mb"] == 900
    assert failed.data.metrics["first_bad_position"] == 512
    assert errored.data.tags["reason"] == "Out of memory."
    series = tracker.client.get_metric_history(failed.info.run_id, "kl_by_position")
    assert sorted((point.step, point.value) for point in series) == list(
        bad.manifest.kl_by_position
    )

    evidence = {"report.html", "manifest.json", "samples.json"}
    assert files_of(tracker, passed) == evidence | {"model"}
    stored = artifact_root(tracker.workspace) / passed.info.run_id / "artifacts" / "model"
    assert contents(stored) == contents(good.folder)
    assert files_of(tracker, failed) == evidence
    assert files_of(tracker, errored) == {"report.html"}
    assert files_of(tracker, parent) == {"report.html", "results.json"}
    assert not versions_of(tracker, "kinds-xnnpack-8da4w")
    assert capfd.readouterr().out == ""


def test_the_same_bytes_are_stored_once_and_the_alias_follows_what_is_published(tracker, tmp_path):
    first = outcome(artifact(tmp_path / "1", name="once", weights=1), published=("s3://b/p",))
    judged_again = outcome(artifact(tmp_path / "1b", name="once", weights=1, kl=0.03), cached=True)
    second = outcome(artifact(tmp_path / "2", name="once", weights=2))
    _, made, reused, _ = record(tracker, first, judged_again, second)

    def published():
        return tracker.client.get_model_version_by_alias("once-xnnpack-8da8w", "published")

    assert len(versions_of(tracker, "once-xnnpack-8da8w")) == 2
    assert "model" not in files_of(tracker, reused)
    assert made.info.run_id in reused.data.tags["mlflow.note.content"]
    assert published().run_id == made.info.run_id
    size = f"{first.manifest.metrics['size_mb']:.4g}"
    figures = {"context": "2048", "kl": "0.02", "size_mb": size}
    assert published().tags.items() >= figures.items()
    assert published().description == f"Context 2048, KL 0.02, {size} MB"
    record(tracker, second.but(publications=first.publications))
    assert int(published().version) == 2


def test_files_are_stored_again_once_their_run_is_deleted(tracker, tmp_path):
    made = outcome(artifact(tmp_path / "a", name="deleted", weights=3))
    tracker.client.delete_run(record(tracker, made)[1].info.run_id)
    assert "model" in files_of(tracker, record(tracker, made)[1])


def test_threads_share_a_tracker(tracker, tmp_path):
    made = outcome(artifact(tmp_path / "a", name="threads", weights=4))
    parent = tracker.start("threads", {})

    def job(_):
        tracker.finish_job(run_id := tracker.start_job(parent, made.job), made)
        return tracker.client.get_run(run_id)

    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(job, range(6)))
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert sum("model" in files_of(tracker, run) for run in runs) == 1
    assert len(versions_of(tracker, "threads-xnnpack-8da8w")) == 1


def test_abandoning_closes_only_what_is_open(tracker, tmp_path):
    made = outcome(artifact(tmp_path / "a"))
    parent = tracker.start("cancelled", {})
    done, running = tracker.start_job(parent, made.job), tracker.start_job(parent, made.job)
    tracker.finish_job(done, made)
    tracker.abandon(parent)
    statuses = [tracker.client.get_run(run).info.status for run in (parent, done, running)]
    assert statuses == ["KILLED", "FINISHED", "KILLED"]


def test_the_next_tracker_closes_a_killed_process_s_runs(tracker):
    alive = tracker.start("alive", {})
    child = subprocess.run(
        [sys.executable, Path(__file__).with_name("killed_run.py")],
        env=os.environ | {"EDGEPROOF_HOME": str(tracker.workspace.root)},
        capture_output=True,
    )
    assert child.returncode == -signal.SIGKILL, child.stderr
    runs = [*json.loads(child.stdout), alive]
    assert {tracker.client.get_run(run).info.status for run in runs} == {"RUNNING"}
    Tracker(tracker.workspace)
    statuses = [tracker.client.get_run(run).info.status for run in runs]
    assert statuses == ["KILLED", "KILLED", "RUNNING"]


def test_secrets_reach_neither_the_database_nor_the_files(tracker, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-private-token")
    job = Pipeline(models="it's <b>/x", targets="s3://key:hunter22@bucket/prefix").jobs()[0]
    error = "401 with a-private-token at https://me:hunter22@host/f?X-Amz-Signature=5ecre7&a=1"
    _, run = record(tracker, Outcome(job=job, error=error))
    assert run.data.tags["reason"] == "401 with *** at https://host/f?X-Amz-Signature=***&a=1"
    for path in artifact_root(tracker.workspace).parent.rglob("*"):
        for secret in (b"a-private-token", b"hunter22", b"5ecre7"):
            assert path.is_dir() or secret not in path.read_bytes(), path


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_an_unreachable_server_is_named_without_its_password(scheme, tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:hunter22@{address}")
    with pytest.raises(EdgeproofError, match=f"{scheme}://{address} cannot be reached") as caught:
        Tracker(Workspace(tmp_path))
    assert "hunter22" not in str(caught.value)


def test_a_local_store_has_a_link_only_while_a_ui_serves_it(tracker, monkeypatch):
    monkeypatch.delenv("EDGEPROOF_MLFLOW_UI", raising=False)
    assert tracker.report_url("abc") is None
    monkeypatch.setenv("EDGEPROOF_MLFLOW_UI", "http://me:pw@127.0.0.1:5000/")
    run = f"http://127.0.0.1:5000/#/experiments/{tracker.experiment}/runs/abc"
    assert tracker.report_url("abc").startswith(f"{run}/artifacts/report.html?")


def test_attempts_can_be_searched_and_the_final_recipe_is_kept(tracker, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("head_bits: 16\n")
    mended = outcome(artifact(tmp_path / "a", name="mended", attempts=ATTEMPTS), recipe_file=recipe)
    advice = Advice(text="Allow a larger file.", command="edgeproof convert m --max-size 70")
    failed = outcome(artifact(tmp_path / "b", name="unmended", passed=False), advice=advice)
    _, job, other = record(tracker, mended, failed)

    def found(query):
        query = f"params.name = 'mended' and {query}"
        return tracker.client.search_runs([tracker.experiment], query, order_by=["params.attempt"])

    attempts = found(f"tags.`mlflow.parentRunId` = '{job.info.run_id}'")
    assert [run.data.tags["attempt.status"] for run in attempts] == ["failed", "error", "passed"]
    assert [run.data.metrics for run in attempts] == [each.metrics for each in ATTEMPTS]
    (final,) = found("params.`changes.head_bits` = '16' and tags.`attempt.final` = 'true'")
    assert final.data.tags["attempt.remedy"] == "a wider head"
    assert [run.info.run_id for run in found("tags.status = 'passed'")] == [job.info.run_id]
    assert (job.data.tags["changes"], job.data.metrics["attempts"]) == ("head_bits=16", 3)
    assert "recipe.yaml" in files_of(tracker, job)
    tags = other.data.tags
    assert (tags["advice"], tags["next_command"]) == (advice.text, advice.command)
