import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeproof.workspace import Usage, Workspace, files_in


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def write(folder):
    (folder / "file").write_bytes(bytes(1000))
    return Usage()


def entry(workspace, key, days_ago):
    seal = workspace.make("stage", key, write).folder.with_suffix(".json")
    os.utime(seal, (time.time() - days_ago * 86_400,) * 2)


def test_collection_goes_by_age_then_by_size(workspace):
    for key, days in (("old", 40), ("middle", 10), ("new", 1)):
        entry(workspace, key, days)
    assert workspace.collect(30 * 86_400, None) == (1, 1000)
    assert workspace.collect(None, 1500) == (1, 1000)
    assert [key for key in ("old", "middle", "new") if workspace.find("stage", key)] == ["new"]


def test_collection_spares_what_a_running_flow_uses(workspace):
    for key in ("used", "unused"):
        entry(workspace, key, 40)
    with workspace.in_use():
        assert workspace.make("stage", "used", None).cached
        assert workspace.collect(0, 0) == (1, 1000)
        assert workspace.find("stage", "used")
    assert workspace.collect(0, 0) == (1, 1000)


def test_collection_removes_only_what_the_workspace_made(workspace):
    theirs = {
        "stages/notes/june/plan.txt",
        "stages/notes/june.json",
        "stages/stage/mine.partial/draft",
        "stages/stage/made.bak/file",
        "runs/poetry",
        "runs/poetry.lock",
    }
    left_by_a_kill = {f"stages/stage/{'a' * 24}.partial/file", f"stages/stage/{'b' * 24}/file"}
    for name in theirs | left_by_a_kill:
        (path := workspace.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    entry(workspace, "made", 1)
    assert workspace.collect(0, 0) == (3, 1004)
    assert {name for name in files_in(workspace.root) if name[:4] in ("stag", "runs")} == theirs


def test_a_discarded_entry_is_built_again_and_stays_readable_until_then(workspace):
    folder = workspace.make("stage", "key", write).folder
    workspace.discard("stage", "key")
    workspace.discard("stage", "never made")
    assert not workspace.find("stage", "key")

    def rewrite(partial):
        (partial / "new").write_bytes((folder / "file").read_bytes())
        return Usage()

    assert not workspace.make("stage", "key", rewrite).cached
    assert list(files_in(folder)) == ["new"]


def test_a_running_build_is_neither_collected_nor_discarded_until_it_ends(workspace):
    started, finish = threading.Event(), threading.Event()

    def slowly(folder):
        started.set()
        finish.wait()
        return write(folder)

    with ThreadPoolExecutor(2) as pool:
        build = pool.submit(workspace.make, "stage", "a" * 24, slowly)
        started.wait()
        discard = pool.submit(workspace.discard, "stage", "a" * 24)
        collected = workspace.collect(0, 0)
        finish.set()
    assert (collected, discard.result()) == ((0, 0), None)
    assert (build.result().folder / "file").exists()
    assert not workspace.find("stage", "a" * 24)
