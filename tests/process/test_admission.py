import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

import pytest

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import EdgeproofError, InputError
from edgeproof.process import admission
from edgeproof.process.admission import Capacity, admitted
from edgeproof.workspace import Workspace
from tests.flows.watch import eventually

ROOM = Capacity(memory_bytes=10, parallel=3)
HOLDER = """
import sys, threading, pathlib
from edgeproof.process.admission import Capacity, admitted
from edgeproof.workspace import Workspace
room, workspace = Capacity(memory_bytes=10, parallel=3), Workspace(pathlib.Path(sys.argv[1]))
with admitted(8, room, workspace, threading.Event()):
    print("in", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def stopping():
    return Event()


@pytest.fixture
def enter(workspace, stopping):
    """Queue a job that leaves as soon as it is admitted."""

    def visit(memory, capacity):
        with admitted(memory, capacity, workspace, stopping):
            return "admitted"

    def start(memory, capacity=ROOM):
        before = set(workspace.folder("admission").iterdir())
        future = pool.submit(visit, memory, capacity)
        eventually(lambda: future.done() or set(workspace.folder("admission").iterdir()) - before)
        return future

    with ThreadPoolExecutor(4) as pool:
        yield start
        stopping.set()


def waiting(*futures):
    return not wait(futures, timeout=1).done


def test_a_job_waits_for_memory_and_small_ones_do_not_starve_it(workspace, enter):
    with admitted(6, ROOM, workspace, Event()):
        assert enter(4).result(60) == "admitted"
        large, small = enter(9), enter(2)
        assert waiting(large, small)
    assert large.result(60) == small.result(60) == "admitted"


def test_parallel_limits_jobs_that_would_fit(workspace, enter):
    with admitted(1, ROOM, workspace, Event()):
        second = enter(1, ROOM.but(parallel=1))
        assert waiting(second)
    assert second.result(60) == "admitted"


def test_a_killed_holder_gives_its_room_back(workspace, enter):
    command = [sys.executable, "-c", HOLDER, workspace.root]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"in\n"
        job = enter(8)
        assert waiting(job)
        holder.kill()
    assert job.result(60) == "admitted"


def test_a_stopped_run_leaves_the_queue(workspace, enter, stopping):
    with admitted(10, ROOM, workspace, Event()):
        job = enter(1)
        stopping.set()
        with pytest.raises(EdgeproofError, match="stopped"):
            job.result(60)


def test_a_job_that_can_never_fit_is_refused(enter):
    with pytest.raises(InputError, match=r"needs about 3 GB .* limit is 2 GB.*memory_gb"):
        enter(3 * 10**9, Capacity.of(Pipeline(models="a/b", memory_gb=2))).result(60)


def test_a_container_limit_is_the_machines_memory(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(admission, "CGROUP_LIMITS", (limit,))
    limit.write_text("max\n")
    assert admission.machine_memory() > 123456
    limit.write_text("123456\n")
    assert Capacity.of(Pipeline(models="a/b")).memory_bytes == 123456


@pytest.mark.parametrize(
    ("needs", "count"), [([], 1), ([1], 1), ([1] * 5, 3), ([9, 4, 9, 5], 2), ([20, 20], 1)]
)
def test_the_cores_are_divided_between_the_jobs_that_fit_together(needs, count):
    assert ROOM.at_once(needs) == count


def test_a_long_wait_is_told_of_and_none_is_not(workspace, stopping, monkeypatch):
    monkeypatch.setattr(admission, "SILENT_POLLS", 1)
    with admitted(8, ROOM, workspace, stopping, stopping.set):
        assert not stopping.is_set()
        waiting = admitted(8, ROOM, workspace, stopping, stopping.set)
        with pytest.raises(EdgeproofError, match="was stopped"), waiting:
            pass
