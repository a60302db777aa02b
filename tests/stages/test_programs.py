"""No file passes, or is published, unrun in a program that it is for, unless that is waived."""

import json
import shutil

import pytest

import edgeproof
from edgeproof.config import document
from edgeproof.config.gates import Gates
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError, PublishError
from edgeproof.formats import FORMATS
from edgeproof.formats.onnx.running.programs import BROWSER, NODE
from edgeproof.formats.programs import Program, unexcused
from edgeproof.formats.traits import Traits
from edgeproof.records.manifest import Check
from edgeproof.stages.matrix import Matrix
from edgeproof.stages.mending.search import recalled
from edgeproof.stages.package import package
from edgeproof.workspace import Workspace
from tests.artifacts import artifact, manifest
from tests.jobs import build, planned

pytestmark = pytest.mark.in_process

ONNX = "onnx-fp32"


@pytest.fixture
def no_node(monkeypatch):
    monkeypatch.setenv("EDGEPROOF_NODE", "a-node-that-is-not-installed")


@pytest.fixture
def waived(tiny, no_node):
    return build(tiny("llama"), ONNX, gates={"waive": "node"})


def unrun(name):
    return Check(gate="runtime", name=name, status="not run")


@pytest.mark.parametrize("given", ["Node, browser", ["node,BROWSER"], ("browser", " node ")])
def test_names_as_they_are_typed(given):
    assert Gates(waive=given).waive == Gates(require=given).require == ("browser", "node")


def test_an_unknown_name_is_refused():
    with pytest.raises(InputError, match=r"waive: no check runs in nodejs\. Did you mean node"):
        document.validate(Gates, {"waive": "nodejs"})


@pytest.mark.parametrize(
    ("required", "waived", "owed"),
    [
        ((), (), ["node: stops", "browser: stops"]),
        ((), ["browser"], ["node: stops"]),
        ((), ["node"], []),
        (["browser"], ["node", "browser"], ["browser: stops"]),
        (["ollama"], ["node"], ["Ollama answers"]),
    ],
)
def test_which_checks_may_be_left_unrun(required, waived, owed):
    traits = Traits()
    traits.programs = (NODE, BROWSER, Program("ollama", "Ollama", "", optional=True))
    checks = map(unrun, ("node: stops", "browser: stops", "Ollama answers", "of no program"))
    found = unexcused(checks, traits.needed(required, waived))
    assert [check.name for check in found] == [*owed, "of no program"]


def test_a_missing_program_is_refused_before_the_model_is_looked_for(no_node):
    with pytest.raises(InputError, match=r"onnx-q8 must be checked in Node\.js 20") as raised:
        edgeproof.convert("./no-such-model", ["pt2", "onnx-q8"])
    assert f"`{NODE.install} && {BROWSER.install}`" in str(raised.value)
    assert "`--waive node,browser`" in str(raised.value)


@pytest.mark.parametrize(
    ("variable", "script", "missing"),
    [
        ("BROWSER", "#!/bin/sh\necho 'Install the snap, 1.0'; exit 1", {"browser"}),
        ("NODE", "#!/bin/sh\necho v12.22.9", {"node", "browser"}),
        ("NODE", "#!/bin/sh\nkill -SEGV $$", {"node", "browser"}),
        ("NODE", "for another CPU", {"node", "browser"}),
    ],
)
def test_a_program_that_does_not_start_is_missing(
    tiny, tmp_path, monkeypatch, variable, script, missing
):
    program = tmp_path / "program"
    program.write_text(script)
    program.chmod(0o755)
    monkeypatch.setenv(f"EDGEPROOF_{variable}", str(program))
    assert FORMATS["onnx"].missing_runtimes() == missing
    with pytest.raises(InputError, match="lacks or cannot start"):
        planned(tiny(), ONNX)


def test_turning_a_program_off_waives_it_unless_it_is_required(tiny, monkeypatch):
    monkeypatch.setenv("EDGEPROOF_BROWSER", "none")
    assert planned(tiny(), ONNX).job.gates.waive == ("browser",)
    with pytest.raises(InputError, match=r"gates\.require: onnx-fp32 must be checked in Chromium"):
        planned(tiny(), ONNX, gates={"require": "browser"})
    assert planned(tiny(), "pt2", gates={"require": "browser"}).job.gates.waive == ()


def test_a_waived_job_passes_says_so_and_is_published(waived, tmp_path):
    result = waived.result()
    assert (result.status, result.metrics["checks_not_run"]) == ("passed", 2)
    assert "It was not run in Chromium, since that check was waived." in result.warnings
    assert waived.manifest.changed_limits == {}
    assert edgeproof.publish_folder(waived.folder, tmp_path).startswith(str(tmp_path))


def test_the_same_evidence_fails_without_the_waiver(waived, tiny, tmp_path):
    plan = planned(tiny("llama"), ONNX, gates={"waive": "node"})
    strict = plan.job.but(gates=plan.job.gates.but(waive=()))
    made = recalled(plan.but(job=strict, as_given=strict), Workspace.open())
    outcome = package(made.plan, made.outcome, Workspace.open())
    assert outcome.advice.text.startswith("Nothing was published. Install Node.js")
    assert outcome.status == "failed"
    assert outcome.manifest.reason.startswith("runtime: node: loads and runs was not run")
    with pytest.raises(PublishError, match="failed its checks"):
        edgeproof.publish_folder(outcome.folder, tmp_path, waive="node")


def test_a_job_for_ray_goes_there_though_it_is_cached_here_unchecked(waived, tiny):
    ray = {"address": "127.0.0.1:1", "exchange": "s3://models"}
    pipeline = Pipeline(models=tiny("llama"), recipes=ONNX, context=128, ray=ray)
    assert list(Matrix(pipeline).uncached) == [0]
    assert list(Matrix(pipeline, waive="node").uncached) == []


def test_verify_takes_only_its_own_users_waiver(waived, tiny, tmp_path):
    folder = shutil.copytree(waived.folder, tmp_path / "copy")
    with pytest.raises(InputError, match="--waive node,browser"):
        edgeproof.verify(folder, tiny("llama"))
    result = edgeproof.verify(folder, tiny("llama"), waive="node")
    assert (result.status, result.metrics["checks_not_run"]) == ("passed", 2)


def test_a_folder_whose_check_was_neither_run_nor_waived_is_not_published(tmp_path):
    """As the first release passed it, with no `waive` among its gates."""
    checks = (*manifest().checks[:-1], unrun("browser: loads and runs"))
    folder = artifact(tmp_path / "made", "onnx-q4", checks=checks, gates={"require": []})
    with pytest.raises(PublishError, match=r"\(browser: loads and runs\).*`--waive browser`"):
        edgeproof.publish_folder(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()

    place = edgeproof.publish_folder(folder, tmp_path / "out", waive="browser")
    edgeproof.publish_folder(artifact(tmp_path / "next", "onnx-q4", weights=1), tmp_path / "out")
    edgeproof.rollback(place)
    restored = json.loads((tmp_path / "out" / place / "manifest.json").read_text())
    assert restored["checks"][-1]["status"] == "not run"
