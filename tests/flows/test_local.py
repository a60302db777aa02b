"""The embedded flow, called in this process."""

import json
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from edgeproof.errors import EdgeproofError
from edgeproof.kinds import TEXT_GENERATION
from edgeproof.process.count import Counted
from edgeproof.service import embedded
from edgeproof.workspace import Workspace
from tests.flows.watch import eventually, mlflow_runs, prefect_rows, stages_among, task_states
from tests.servers import free_ports

STAGES = ["export", "accept", "reference", "lower", *TEXT_GENERATION.gates]


def kill_the_next_stage():
    (stage, *_) = eventually(lambda: stages_among(psutil.Process().children(recursive=True)))
    stage.kill()


@pytest.fixture(scope="module")
def first(run, tiny, tmp_path_factory):
    """Three jobs: one is killed, one passes and is published, and one has no model."""
    target = tmp_path_factory.mktemp("target")
    models = [tiny("llama"), tiny("gemma3"), tmp_path_factory.mktemp("empty")]
    with ThreadPoolExecutor() as pool:

        def progress(model, recipe, step):
            if (model, step) == (str(models[0]), "reference") and not isinstance(step, Counted):
                pool.submit(kill_the_next_stage)

        return run("first", progress, models=models, targets=target, parallel=1)


def test_a_killed_job_leaves_the_others_running(first):
    killed, passed, refused = first
    assert [outcome.status for outcome in first] == ["error", "passed", "error"]
    assert "was killed (SIGKILL)" in killed.error
    assert "export" in killed.usage
    assert (killed.refused, refused.refused) == (False, True)
    assert (len(killed.published), len(passed.published)) == (0, 1)


def test_every_step_is_a_task_in_the_workspaces_database(first, home):
    states = task_states(home, "first")
    for step in ["download", *STAGES, "package", "track"]:
        assert states[f"{step} · tiny-gemma3 · xnnpack-fp32"] == "Completed"
    assert states[f"publish · tiny-gemma3 · xnnpack-fp32 · {first[1].published[0]}"] == "Completed"
    killed = {name.split(" · ")[0]: state for name, state in states.items() if "llama" in name}
    finished = dict.fromkeys(["download", "export", "accept", "track"], "Completed")
    assert killed == finished | {"reference": "Failed", "tiny-llama": "Failed"}
    logs = " ".join(text for (text,) in prefect_rows(home, "select message from log"))
    assert logs.count("reference was killed (SIGKILL)") == 1
    assert "Traceback" not in logs
    query = "select type, data from artifact join flow_run f on flow_run_id = f.id where f.name = ?"
    artifacts = dict(prefect_rows(home, query, "first"))
    assert artifacts["progress"] == 100
    assert "| tiny-gemma3 · xnnpack-fp32 | passed |" in json.loads(artifacts["markdown"])


def test_mlflow_has_a_child_for_every_job(first, home):
    parent, children = mlflow_runs(home, "prefect.flow_run", "first")
    assert (parent.info.status, len(children)) == ("FAILED", 3)
    assert children["tiny-llama, xnnpack-fp32"].info.status == "FAILED"
    assert children["tiny-gemma3, xnnpack-fp32"].data.metrics["kl"] < 1e-5


def test_a_cached_job_runs_no_stage_and_needs_no_memory(first, run, tiny, home):
    cached, too_large = run("again", models=[tiny("gemma3"), tiny("llama")], memory_gb=0.001)
    assert (cached.status, cached.cached, cached.folder) == ("passed", True, first[1].folder)
    assert too_large.refused
    assert "memory_gb" in too_large.error
    steps = {name.split(" · ")[0] for name in task_states(home, "again")}
    assert not steps & {"download", *STAGES}


def test_force_makes_each_stage_once_though_two_jobs_share_it(first, run, tiny, home):
    twins = [{"model": str(tiny("gemma3")), "name": name} for name in ("one", "two")]
    outcomes = run("forced", force=True, models=twins, parallel=2)
    assert [outcome.status for outcome in outcomes] == ["passed", "passed"]
    states = task_states(home, "forced")
    for stage in STAGES:
        both = sorted(states[f"{stage} · {name} · xnnpack-fp32"] for name in ("one", "two"))
        assert both == ["Cached", "Completed"]
        assert outcomes[0].usage[stage] == outcomes[1].usage[stage]


def test_a_failed_gate_publishes_nothing(first, run, tiny, tmp_path):
    target = tmp_path / "target"
    model = {"model": str(tiny("gemma3")), "gates": {"min_top1": 1, "max_kl": 1e-30}}
    (outcome,) = run("strict", models=model, targets=target)
    assert (outcome.status, outcome.published, target.exists()) == ("failed", (), False)


def test_a_failed_target_spares_the_others_and_a_rerun_finishes(first, run, tiny, home, tmp_path):
    blocked = tmp_path / "blocked"
    settings = {"models": tiny("gemma3"), "targets": [blocked / "model", tmp_path / "open"]}
    (outcome,) = run("blocked", lambda *_: blocked.write_text("not a folder"), **settings)
    assert outcome.status == "error"
    assert outcome.published == (str(tmp_path / "open/tiny-gemma3/xnnpack-fp32"),)
    assert str(blocked) in outcome.error
    publishes = [state for name, state in task_states(home, "blocked").items() if "publish" in name]
    assert sorted(publishes) == ["Completed", "Failed"]
    blocked.unlink()
    (outcome,) = run("unblocked", **settings)
    assert (outcome.status, outcome.cached, len(outcome.published)) == ("passed", True, 2)


def test_with_mlflow_down_the_old_release_stays_and_a_rerun_does_not_convert(
    first, run, tiny, tmp_path, home, monkeypatch
):
    model, target = shutil.copytree(tiny("gemma3"), tmp_path / "model"), tmp_path / "target"
    run("old-release", models=model, targets=target)
    old = Workspace(home).digests(target)
    shutil.copytree(tiny("llama"), model, dirs_exist_ok=True)

    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_ports(1)[0]}")
        (outcome,) = run("mlflow-down", models=model, targets=target)
    assert (outcome.status, outcome.manifest.status) == ("error", "passed")
    assert "MLflow at http://127.0.0.1" in outcome.error
    assert Workspace(home).digests(target) == old

    (outcome,) = run("mlflow-back", models=model, targets=target)
    assert (outcome.status, outcome.cached) == ("passed", True)
    assert Workspace(home).digests(target) != old


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux sets another's limits.")
def test_a_prefect_database_that_cannot_be_written_is_explained(first, run, tiny, home, capfd):
    server = psutil.Process(embedded._servers[Workspace(home)].child.process.pid)

    def fill_the_disk(*_):
        server.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))

    try:
        with pytest.raises(EdgeproofError, match=r"Prefect server failed.*disk is full"):
            run("full", fill_the_disk, models=tiny("gemma3"))
    finally:
        server.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert "Traceback" not in capfd.readouterr().err
    (outcome,) = run("freed", models=tiny("gemma3"))
    assert (outcome.status, outcome.cached) == ("passed", True)


def test_a_named_prefect_server_that_is_down_is_explained(run, tiny, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_ports(1)[0]}/api")
    with pytest.raises(EdgeproofError, match=r"does not answer.*unset PREFECT_API_URL"):
        run("prefect-down", models=tiny("gemma3"))
