"""What a stage's key covers."""

import subprocess
import sys
from pkgutil import resolve_name
from typing import get_args

import pytest

from edgeproof.kinds import KINDS
from edgeproof.records.evidence import Gate
from edgeproof.stages import keys
from edgeproof.stages.execute import needs_of, stages_to_run
from edgeproof.stages.table import GATES, ROWS
from edgeproof.workspace import Usage
from tests.jobs import planned


def changed_by(name, model, recipe, monkeypatch):
    """The stages that get another key when one of our files is edited."""
    before = planned(model, recipe).stage_keys
    edited = keys.PACKAGE / name
    assert edited.is_file()
    digest = keys._digest
    with monkeypatch.context() as patch:
        patch.setattr(keys, "code", keys.code.__wrapped__)
        patch.setattr(keys, "_digest", lambda path: "new" if path == edited else digest(path))
        after = planned(model, recipe).stage_keys
    return {stage for stage in before if before[stage] != after[stage]}


@pytest.mark.parametrize(
    ("name", "recipe", "changed", "kept"),
    [
        ("checkpoint/load.py", "gguf-q4", {"export", "reference", "calibrate"}, set()),
        ("graph/trace.py", "gguf-q4", {"export", "quantize", "parity"}, {"reference"}),
        ("quantize/seeds.json", "gguf-q4", {"calibrate", "quantize"}, {"export", "reference"}),
        ("formats/gguf/blocks.py", "gguf-q4", {"quantize", "lower"}, {"export", "calibrate"}),
        ("checks/probes/prose.txt", "pt2", {"reference", "parity"}, {"export"}),
        ("formats/onnx/running/web/probe.mjs", "onnx-q8", {"runtime"}, {"export"}),
        ("formats/pt2/plain_torch.py", "pt2", {"runtime"}, {"export", "reference"}),
        ("tracking/report.py", "pt2", set(), {"export", "reference", "lower", "runtime"}),
    ],
)
def test_a_key_covers_the_code_that_its_stage_reaches(
    tiny, monkeypatch, name, recipe, changed, kept
):
    found = changed_by(name, tiny(), recipe, monkeypatch)
    assert changed <= found
    assert not kept & found


def test_the_table_is_whole_and_in_order():
    earlier = set()
    for stage in ROWS:
        assert all(callable(resolve_name(stage.path(encodes))) for encodes in (False, True))
        assert set(stage.needs) <= earlier
        earlier.add(stage.name)
    assert {stage.gate for stage in ROWS if stage.name in GATES} == set(get_args(Gate))
    for kind in KINDS.values():
        assert {*kind.gates, *kind.functions} <= earlier
        assert all(callable(resolve_name(each)) for each in (kind.load, *kind.functions.values()))


def test_planning_imports_no_torch(tiny):
    script = (
        "import sys; from edgeproof.config.pipeline import Pipeline;"
        "from edgeproof.stages.matrix import preflight, Workspace;"
        "pipeline = Pipeline(models=sys.argv[1], recipes=['gguf-q4', 'xnnpack-8da4w', 'awq']);"
        "preflight(pipeline.jobs(), Workspace.open()); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tiny()], check=True)


def test_a_stage_that_comes_out_otherwise_outdates_what_was_made_from_it(tiny, workspace):
    """As when other threads round a weight otherwise, after `gc` or `--force`."""
    plan = planned(tiny(), "xnnpack-8da8w")

    def make(stage, text):
        def write(folder):
            (folder / "file").write_text(text)
            return Usage()

        return workspace.make(stage, plan.stage_keys[stage], write, needs_of(stage, plan))

    for stage in plan.stages:
        make(stage, "first")
    workspace.discard("quantize", plan.stage_keys["quantize"])
    make("quantize", "first")
    assert stages_to_run(plan, workspace) == ()

    workspace.discard("quantize", plan.stage_keys["quantize"])
    make("quantize", "second")
    assert stages_to_run(plan, workspace) == ("lower",)
    assert not make("lower", "second").cached
    assert set(stages_to_run(plan, workspace)) == set(KINDS[plan.kind].gates)
