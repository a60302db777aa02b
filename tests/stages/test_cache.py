"""What is reused, and what is not."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import edgeproof
from edgeproof import api
from edgeproof.errors import InputError
from edgeproof.stages import plan as planning
from edgeproof.stages.execute import CHILDREN, run_stage
from edgeproof.workspace import Usage
from tests.jobs import build, lowered, planned
from tests.models import tiny_model

pytestmark = pytest.mark.in_process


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


def test_too_little_disk_is_refused(tiny, workspace):
    plan = planned(tiny())
    planning.check_disk(plan, workspace)
    huge = plan.checkpoint.but(weights={"model.safetensors": 10**15})
    with pytest.raises(InputError, match=r"GB of disk.*edgeproof gc"):
        planning.check_disk(plan.but(checkpoint=huge), workspace)


@pytest.mark.parametrize("role", ["task", "evaluation", "calibration"])
@pytest.mark.parametrize("put_back", [False, True])
def test_rows_that_change_during_a_stage_are_not_cached(
    tiny, tmp_path, workspace, monkeypatch, role, put_back
):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(text := '{"prompt": "a", "completion": "b"}\n')
    recipe = {"base": "xnnpack-8da4w"} | ({role: rows} if role == "calibration" else {})
    plan = planned(tiny(), recipe, **({} if role == "calibration" else {role: rows}))

    def stage(*arguments):
        time.sleep(0.02)  # A tick of the file system's clock.
        rows.write_text(text.replace("b", "c"))
        if put_back:
            rows.write_text(text)
        return Usage()

    monkeypatch.setattr(CHILDREN, "call", stage)
    with pytest.raises(InputError, match=r"rows\.jsonl changed during the run"):
        run_stage("parity", plan, workspace)
    assert workspace.find("parity", plan.stage_keys["parity"]) is None


def test_an_artifact_that_is_swapped_during_verify_leaves_no_verdict(tiny, tmp_path, workspace):
    good = lowered(tiny())
    folder = shutil.copytree(lowered(tiny(seed=1)), tmp_path / "artifact")

    def swap(model, recipe, stage):
        if stage == "parity":
            shutil.copyfile(good / "model.pte", folder / "model.pte")

    with pytest.raises(InputError, match=r"model\.pte changed during the run"):
        edgeproof.verify(folder, tiny(), context=128, progress=swap)
    assert not list(workspace.root.glob("stages/parity/*.json"))


def test_flags_and_a_pipeline_with_the_same_settings_share_every_stage(tiny, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text("Some text.\n" * 200)
    keys = (
        "vocabulary: 300, max_size: 5, calibration: text.txt, methods: [gptq, rotate, awq, search]"
    )
    pipeline = tmp_path / "pipeline.yaml"
    pipeline.write_text(f"models: {tiny()}\nrecipes: {{base: xnnpack-8da4w, {keys}}}\n")
    monkeypatch.setattr(api, "_run", lambda matrix: matrix.planned[0].stage_keys)
    by_flags = api.convert(tiny(), "xnnpack-8da4w", vocabulary=300, max_size=5.0, calibration=text)
    assert by_flags == api.run(pipeline)
