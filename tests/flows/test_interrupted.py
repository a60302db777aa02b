"""The embedded flow, called from a script that has no `__main__` guard."""

import os
import signal
import subprocess
import sys

import pytest

from tests.flows.watch import Family, eventually, mlflow_runs, prefect_rows, stages_among
from tests.servers import free_ports

SCRIPT = """
import signal, sys
from edgeproof.config.pipeline import Pipeline
from edgeproof.service.embedded import run_here
from edgeproof.stages.matrix import Matrix

signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests in the background ignore it.
pipeline = Pipeline(name=sys.argv[1], models=sys.argv[2], recipes="xnnpack-fp32", context=128)
try:
    (outcome,) = run_here(Matrix(pipeline, lambda model, recipe, step: print(step, flush=True)))
except KeyboardInterrupt:
    sys.exit(130)
assert "torch" not in sys.modules
print(outcome.status, outcome.folder)
"""


@pytest.fixture
def family(tmp_path):
    """A new workspace, and a user whose own Prefect profile names another server."""
    profile = tmp_path / "user/.prefect/profiles.toml"
    profile.parent.mkdir(parents=True)
    url = f"http://127.0.0.1:{free_ports(1)[0]}/api"
    profile.write_text(f'active = "mine"\n[profiles.mine]\nPREFECT_API_URL = "{url}"\n')
    (tmp_path / "script.py").write_text(SCRIPT)
    with Family(EDGEPROOF_HOME=tmp_path / "workspace", HOME=tmp_path / "user") as family:
        del family.environment["PREFECT_HOME"]
        yield family
    assert list(profile.parent.iterdir()) == [profile]


@pytest.fixture
def start(family, tiny, tmp_path):
    return lambda name: subprocess.Popen(
        [sys.executable, "script.py", name, tiny("gemma3")],
        cwd=tmp_path,
        env=family.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finished_stages(home):
    return {path: path.stat().st_ino for path in home.glob("stages/*/*") if not path.suffix}


def test_runs_that_are_killed_or_interrupted_leave_nothing_and_two_at_once_resume(
    family, start, tmp_path
):
    home = tmp_path / "workspace"
    for stage, stop in [("reference", signal.SIGKILL), ("lower", signal.SIGINT)]:
        with start(stop.name) as process:
            assert f"{stage}\n" in process.stdout
            eventually(lambda: stages_among(family.alive()))
            os.killpg(process.pid, stop)
            eventually(lambda: not family.alive(), 120)
            (warning,) = process.stderr.read().splitlines()
            assert warning.startswith("The Prefect profile mine names a server")
        assert process.returncode == (130 if stop == signal.SIGINT else -stop)
        assert not list(home.glob("stages/package/*"))

    for name in ("SIGKILL", "SIGINT"):
        parent, children = mlflow_runs(home, "prefect.flow_run", name)
        assert [run.info.status for run in (parent, *children.values())] == ["KILLED"] * 2
    assert prefect_rows(home, "select state_type from flow_run") == [("CRASHED",)] * 2
    assert prefect_rows(home, "select name from task_run where state_type = 'RUNNING'") == []
    done = finished_stages(home)
    assert {path.parent.name for path in done} >= {"export", "reference"}

    # Both also find that the databases have to be made.
    for name in ("prefect", "mlflow"):
        (home / name).rename(home / f"old-{name}")
    both = [start("one"), start("two")]
    outputs, errors = zip(*(process.communicate(timeout=900) for process in both), strict=True)
    assert errors == (f"{warning}\n",) * 2
    (ending,) = {output.splitlines()[-1] for output in outputs}
    assert ending.startswith("passed ")
    assert done.items() <= finished_stages(home).items()
    assert prefect_rows(home, "select state_type from flow_run") == [("COMPLETED",)] * 2
    assert family.alive() == []
