"""Versions after their run: the alias follows releases, and collection frees their files."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from edgeproof.cli.commands import gc
from edgeproof.config.target import Target
from edgeproof.publish.release import publish, rollback
from edgeproof.records.manifest import read_manifest
from edgeproof.tracking.aliases import follow
from edgeproof.tracking.copies import copies
from edgeproof.tracking.registry import COLLECTED, CONTENT, copy_of
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Usage, Workspace, size_of
from tests.artifacts import artifact, contents, outcome
from tests.servers import free_ports
from tests.tracking.recording import files_of, record, versions_of

NAME, DAY = "tiny-xnnpack-8da8w", 86_400


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Making one takes longer than any of these tests."""
    Tracker(workspace := Workspace(tmp_path_factory.mktemp("empty")))
    return workspace.root / "mlflow" / "mlflow.db"


@pytest.fixture
def tracker(database, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEPROOF_HOME", str(tmp_path / "a workspace"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "here")
    shutil.copy(database, Workspace.open().folder("mlflow"))
    return Tracker(Workspace.open())


def aliased(tracker, name=NAME):
    return int(tracker.client.get_registered_model(name).aliases.get("published", 0))


def stored(tracker, folder, days=0):
    _, run = record(tracker, outcome(folder))
    copy = copy_of(tracker.workspace, run.info.run_id)
    os.utime(copy, (time.time() - days * DAY,) * 2)
    return copy


def collect(tracker, age=None, size=None):
    return tracker.workspace.collect(age, size, copies(tracker.workspace))


def test_the_alias_follows_publish_and_rollback(tracker, tmp_path, caplog):
    target = Target(to=str(tmp_path / "live"))
    old, new, unknown = (artifact(tmp_path / str(n), weights=n) for n in range(3))
    follow(publish(old, target))  # Nothing is registered yet.
    record(tracker, outcome(old), outcome(new))
    follow(published := publish(new, target))
    assert aliased(tracker) == 2
    assert "manifests" not in published.model_dump()
    follow(rollback(target))
    assert aliased(tracker) == 1
    follow(publish(unknown, target))
    assert aliased(tracker) == 0
    assert not caplog.text


def test_each_dtype_of_a_place_has_its_alias_until_it_is_removed(tracker, tmp_path):
    target = Target(to=str(tmp_path / "live"))
    q4, q8 = (artifact(tmp_path / recipe, recipe) for recipe in ("onnx-q4", "onnx-q8"))
    newer = artifact(tmp_path / "newer", "onnx-q4", weights=1)
    record(tracker, *map(outcome, (q4, q8, newer)))
    publish(q4, target)
    follow(publish(q8, target))
    assert [aliased(tracker, f"tiny-onnx-{dtype}") for dtype in ("q4", "q8")] == [1, 1]
    follow(publish(newer, target))
    assert [aliased(tracker, f"tiny-onnx-{dtype}") for dtype in ("q4", "q8")] == [2, 0]


def test_a_version_is_found_by_the_tag_that_the_first_release_gave_it(tracker):
    manifest = read_manifest(Path(__file__).parents[1] / "compatibility" / "version-1")
    name = f"{manifest.name}-{manifest.recipe['name']}"
    tracker.client.create_registered_model(name)
    tags = {CONTENT: "7573f6c64053483dccc5f195"}
    tracker.client.create_model_version(name, "s3://b/model", tracker.start("old", {}), tags)
    tracker.registry.follow(manifest, ())
    assert aliased(tracker, name) == 1


def test_following_only_warns_if_mlflow_is_down(tmp_path, monkeypatch, caplog):
    published = publish(artifact(tmp_path / "a"), Target(to=str(tmp_path / "live")))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
    follow(published)
    assert "was not moved" in caplog.text
    assert "cannot be reached" in caplog.text


def test_without_a_store_mlflow_is_not_imported(tmp_path):
    script = """if True:
        import sys
        from edgeproof.cli.commands import gc
        from edgeproof.tracking.aliases import Published, follow
        follow(Published.model_construct())
        gc()
        assert "mlflow" not in sys.modules
    """
    home = {"EDGEPROOF_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | home, check=True)
    assert not list(tmp_path.rglob("*.db"))


def test_only_listed_files_are_stored(tracker, tmp_path):
    listed = contents(folder := artifact(tmp_path / "a", "onnx-q4"))
    (folder / "report.html").write_text("The user's rows.")
    assert contents(stored(tracker, folder)) == listed


def test_copies_and_stages_share_one_age_and_one_size(tracker, tmp_path):
    def build(folder):
        (folder / "file").write_bytes(bytes(1000))
        return Usage(seconds=1, peak_mb=1)

    old, middle, used_again = (
        stored(tracker, artifact(tmp_path / str(days), "onnx-q4", weights=days), days)
        for days in (40, 20, 50)
    )
    record(tracker, outcome(tmp_path / "50"))
    entry = tracker.workspace.make("export", "0" * 24, build)
    size = size_of(old)
    removed, freed = collect(tracker, age=30 * DAY)
    assert (removed, old.exists()) == (1, False)
    assert freed >= size
    assert collect(tracker, size=1.5 * size_of(middle))[0] == 1
    assert [path.exists() for path in (middle, used_again, entry.folder)] == [False, True, True]


def test_collection_spares_what_is_needed_and_what_is_not_ours(tracker, tmp_path):
    client = tracker.client
    champion, running, borrowed, annotated = folders = [
        stored(tracker, artifact(tmp_path / str(n), weights=n), days=1) for n in range(4)
    ]
    client.set_registered_model_alias(NAME, "champion", "1")
    client.update_run(running.parents[1].name, "RUNNING")
    client.create_registered_model("theirs")
    client.create_model_version("theirs", borrowed.as_uri(), borrowed.parents[1].name)
    (annotated / "notes.txt").write_text("Mine.")
    client.log_artifacts(theirs := tracker.start("theirs", {}), str(tmp_path / "0"), "model")
    client.set_terminated(theirs)
    spared = [champion, running, borrowed, copy_of(tracker.workspace, theirs)]
    before = [contents(folder) for folder in spared]
    assert collect(tracker, 0, 0)[0] == 1
    assert [contents(folder) for folder in spared] == before
    assert contents(folders[-1]) == {"notes.txt": b"Mine."}


def test_a_collected_version_says_so_and_is_stored_again(tracker, tmp_path, caplog):
    copy = stored(tracker, folder := artifact(tmp_path / "a"), days=1)
    run = tracker.client.get_run(copy.parents[1].name)
    gc(max_age=0.5)
    assert files_of(tracker, run) == {"report.html", "manifest.json", "samples.json"}
    assert tracker.client.get_run(run.info.run_id).data.metrics == run.data.metrics
    assert [COLLECTED in each.tags for each in versions_of(tracker, NAME)] == [True]
    follow(publish(folder, Target(to=str(tmp_path / "live"))))
    assert "removed MLflow's copy" in caplog.text

    record(tracker, outcome(folder))
    assert contents(copy) == contents(folder)
    assert [COLLECTED in each.tags for each in versions_of(tracker, NAME)] == [False]


def test_copies_are_left_if_mlflow_cannot_say_which_are_needed(
    tracker, tmp_path, monkeypatch, caplog
):
    copy = stored(tracker, artifact(tmp_path / "a"), days=1)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert collect(tracker, 0, 0) == (0, 0)
    assert copy.exists()
    assert "were left" in caplog.text
