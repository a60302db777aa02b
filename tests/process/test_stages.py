"""Real stages in their child processes."""

import errno
import os
import resource
import signal
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from edgeproof.errors import EdgeproofError, describe
from edgeproof.process import children
from edgeproof.stages import execute
from edgeproof.stages.execute import CHILDREN, run_stage
from edgeproof.stages.records import EVIDENCE
from tests.flows.watch import eventually
from tests.jobs import build, planned


@pytest.fixture
def launcher():
    CHILDREN.warm_up()
    return psutil.Process(CHILDREN.launcher.pid)


def grandchildren(process):
    with suppress(psutil.NoSuchProcess):
        return [each for child in process.children() for each in child.children()]


def test_a_job_passes_with_the_start_method_of_a_mac(tiny, workspace, monkeypatch):
    """Each spawned stage imports torch, so only two are: the first, and one with a child."""
    plan, spawned = planned(tiny()), children.Children(CHILDREN.function)
    for stage in plan.stages:
        with monkeypatch.context() as patch:
            if stage in ("export", "runtime"):
                patch.setattr(children, "START_METHOD", "spawn")
                patch.setattr(execute, "CHILDREN", spawned)
            assert not run_stage(stage, plan, workspace).cached
    assert build(tiny()).status == "passed"
    assert psutil.Process(spawned.launcher.pid).memory_info().rss < 150e6  # It has no torch.
    spawned.stop()


def test_a_time_out_fails_the_stage_and_the_next_one_runs(tiny, workspace):
    with pytest.raises(EdgeproofError, match="export timed out"):
        run_stage("export", planned(tiny(), timeout_minutes=1e-5), workspace)
    assert not list(workspace.root.glob("stages/export/*"))
    assert run_stage("export", planned(tiny()), workspace).usage.peak_mb > 100


def test_a_check_that_dies_is_kept_as_a_failure_only_if_it_crashed(
    tiny, workspace, launcher, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # Where a crash may leave its core.
    plan = planned(tiny(), timeout_minutes=2)
    log = workspace.folder("logs") / f"parity-{plan.stage_keys['parity']}.log"

    def kill(death):
        (stage,) = eventually(lambda: grandchildren(launcher))
        stage.suspend()
        log.unlink()
        log.touch()
        stage.send_signal(death)
        with suppress(psutil.NoSuchProcess):
            stage.resume()

    def run(death):
        log.unlink(missing_ok=True)
        os.mkfifo(log)  # The stage waits as it opens this.
        threading.Thread(target=kill, args=(death,), daemon=True).start()
        return run_stage("parity", plan, workspace)

    with pytest.raises(EdgeproofError, match=r"parity was killed \(SIGKILL\) at \d+ MB.*memory"):
        run(signal.SIGKILL)
    assert not list(workspace.root.glob("stages/parity/*"))
    assert "parity crashed with SIGABRT" in (run(signal.SIGABRT).folder / EVIDENCE).read_text()
    assert run_stage("parity", plan, workspace).cached


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can limit another process.")
def test_a_write_that_fails_leaves_nothing_and_a_rerun_resumes(tiny, workspace, launcher):
    plan = planned(tiny())
    run_stage("export", plan, workspace)
    launcher.rlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    try:
        with pytest.raises(EdgeproofError, match=r"lower failed.*File too large"):
            run_stage("lower", plan, workspace)
    finally:
        launcher.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert not list(workspace.root.glob("stages/lower/*"))
    cached = [run_stage(stage, plan, workspace).cached for stage in ("export", "lower")]
    assert cached == [True, False]


def test_a_full_disk_is_told_in_words():
    native = RuntimeError(f"Error while serializing: {os.strerror(errno.ENOSPC)} (os error 28)")
    assert describe(native).startswith("The disk is full.")
