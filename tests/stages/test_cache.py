"""What is reused, what is not, and what happens when a stage dies."""

import os
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from edgeproof.errors import EdgeproofError, InputError, describe
from edgeproof.stages import plan as planning
from edgeproof.stages import worker
from edgeproof.stages.execute import run_stage
from edgeproof.workspace import Usage
from tests.jobs import build, planned
from tests.models import tiny_model


def test_what_a_change_reuses(tiny, tmp_path, workspace):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    first, keys = build(folder, "xnnpack-8da8w"), planned(folder, "xnnpack-8da8w").stage_keys
    again = build(folder, "xnnpack-8da8w")
    assert (first.cached, again.cached, again.folder) == (False, True, first.folder)

    strict = build(folder, "xnnpack-8da8w", gates={"max_kl": 1e-9})
    assert (strict.cached, strict.status) == (True, "failed")
    assert strict.folder != first.folder

    shared = planned(folder, "pt2").stage_keys.items() & keys.items()
    assert {stage for stage, _ in shared} == {"export", "reference"}

    stat = (folder / "model.safetensors").stat()
    tiny_model(seed=1).save_pretrained(folder)
    os.utime(folder / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not planned(folder, "xnnpack-8da8w").stage_keys.items() & keys.items()


def test_onnx_in_fp32_and_fp16_share_their_integers_and_no_gate_shapes_a_file(tiny):
    plain, half = (planned(tiny(), recipe).stage_keys for recipe in ("onnx-q4", "onnx-q4f16"))
    assert plain["quantize"] == half["quantize"]
    assert plain["lower"] != half["lower"]
    strict = {"base": "onnx-q4f16", "gates": {"min_fp16_headroom": 100}}
    assert planned(tiny(), strict).stage_keys == half


def test_damaged_entries_are_made_again(tiny, workspace):
    first = build(tiny())
    good = (first.folder / "model.pte").read_bytes()
    for path in workspace.root.glob("stages/*/*/model.pte"):
        path.write_bytes(good[:-1] + b"x")
    next(workspace.root.glob("stages/parity/*.json")).write_text('{"files"')
    second = build(tiny())
    assert (second.cached, second.status) == (False, "passed")
    assert (second.folder / "model.pte").read_bytes() == good


def test_weights_that_change_during_a_run_are_not_cached(tiny, tmp_path, workspace):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    plan = planned(folder)
    tiny_model(seed=1).save_pretrained(folder)
    with pytest.raises(InputError, match="changed during the run"):
        run_stage("export", plan, workspace)
    assert workspace.find("export", plan.stage_keys["export"]) is None


def test_two_callers_build_an_entry_once(workspace):
    calls = []

    def write(folder):
        calls.append(folder)
        time.sleep(0.2)
        (folder / "file").write_text("x")
        return Usage()

    with ThreadPoolExecutor() as pool:
        entries = list(pool.map(lambda _: workspace.make("stage", "key", write), range(4)))
    assert (len(calls), sum(entry.cached for entry in entries)) == (1, 3)


def test_a_time_out_fails_the_stage_and_the_next_one_runs(tiny, workspace):
    with pytest.raises(EdgeproofError, match="export timed out"):
        run_stage("export", planned(tiny(), timeout_minutes=1e-5), workspace)
    assert not list(workspace.root.glob("stages/export/*"))
    assert run_stage("export", planned(tiny()), workspace).usage.peak_mb > 100


def test_a_killed_stage_says_so_and_leaves_nothing(tiny, workspace):
    plan = planned(tiny(), context=4096)
    run_stage("export", plan, workspace)
    workers = [psutil.Process(each.pid) for each in worker._all if each.poll() is None]

    def kill():
        while not (children := [child for each in workers for child in each.children()]):
            time.sleep(0.005)
        children[0].send_signal(signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    with pytest.raises(EdgeproofError, match=r"reference was killed \(SIGKILL\).*memory"):
        run_stage("reference", plan, workspace)
    assert not list(workspace.root.glob("stages/reference/*"))


def test_a_write_that_fails_leaves_nothing_and_a_rerun_resumes(tiny, workspace):
    plan = planned(tiny())
    run_stage("export", plan, workspace)
    workers = [psutil.Process(each.pid) for each in worker._all if each.poll() is None]
    try:
        for each in workers:
            each.rlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(EdgeproofError, match=r"lower failed.*File too large"):
            run_stage("lower", plan, workspace)
    finally:
        for each in workers:
            each.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert not list(workspace.root.glob("stages/lower/*"))
    assert [run_stage(stage, plan, workspace).cached for stage in ("export", "lower")] == [
        True,
        False,
    ]


def test_a_full_disk_is_told_in_words():
    with pytest.raises(OSError, match="space") as caught:
        Path("/dev/full").write_text("x")
    assert describe(caught.value).startswith("The disk is full.")


def test_too_little_disk_is_refused(tiny, workspace):
    plan = planned(tiny())
    planning.check_disk(plan, workspace)
    huge = plan.checkpoint.but(weights={"model.safetensors": 10**15})
    with pytest.raises(InputError, match=r"GB of disk.*edgeproof gc"):
        planning.check_disk(plan.but(checkpoint=huge), workspace)


def entry(workspace, key, days_ago):
    def write(folder):
        (folder / "file").write_bytes(bytes(1000))
        return Usage()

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
