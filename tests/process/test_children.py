"""Each test runs with Linux's start method, and with macOS's."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from edgeproof.errors import Crash, EdgeproofError, InputError
from edgeproof.process import children as module
from edgeproof.process.children import Children
from tests.flows.watch import MARK, Family, eventually
from tests.process.conduct import FUNCTION, Conduct

ROOT = Path(__file__).parents[2]
SCRIPT = """
import multiprocessing, pathlib, signal, sys
from edgeproof.process import children
from tests.process.conduct import FUNCTION, Conduct

print("main")
signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests in the background ignore it.
children.START_METHOD = sys.argv[1]
conduct, folder = Conduct.model_validate_json(sys.argv[2]), pathlib.Path.cwd()
call = lambda: children.Children(FUNCTION).call("stage", conduct, folder, folder / "log", 15)
call()
assert multiprocessing.get_start_method(allow_none=True) is None
daemon = multiprocessing.get_context("fork").Process(target=call, daemon=True)
daemon.start()
daemon.join()
sys.exit(daemon.exitcode)
"""


@pytest.fixture(params=["fork", "spawn"], autouse=True)
def method(request, monkeypatch):
    name = request.param if sys.platform == "linux" else "spawn"
    monkeypatch.setattr(module, "START_METHOD", name)
    return name


@pytest.fixture(autouse=True)
def family(monkeypatch):
    with Family(PYTHONPATH=ROOT) as family:
        for name in (MARK, "PYTHONPATH"):
            monkeypatch.setenv(name, family.environment[name])
        yield family


@pytest.fixture
def children():
    children = Children(FUNCTION)
    yield children
    children.stop()


@pytest.fixture
def call(children, tmp_path):
    def call(minutes=15, folder=tmp_path, **conduct):
        return children.call("stage", Conduct(**conduct), folder, folder / "log", minutes)

    return call


@pytest.fixture
def script(method, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return lambda **conduct: subprocess.Popen(
        [sys.executable, "script.py", method, Conduct(**conduct).model_dump_json()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    )


@pytest.fixture
def brood(method):
    """Only Linux can find a process that has left both its parent and its session."""
    return ("group", "session", "orphan", *["detached orphan"] * (method == "fork"))


def seen(folder):
    eventually((folder / "seen.json").exists, 120)
    return json.loads((folder / "seen.json").read_text())


def sleepers(family):
    found = 0
    for process in family.alive():
        with suppress(psutil.Error):
            found += process.name() == "sleep"
    return found


def test_a_call_has_the_present_environment_and_directory_and_its_own_log_and_peak(
    call, method, tmp_path, monkeypatch
):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    monkeypatch.setenv("COLOUR", "red")
    large, first = call(hold_mb=200), seen(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLOUR")
    gone.rmdir()
    small, second = call(), seen(tmp_path)
    assert [(each["colour"], each["cwd"]) for each in (first, second)] == [
        ("red", str(gone)),
        (None, str(tmp_path)),
    ]
    assert large.peak_mb - small.peak_mb == pytest.approx(200, abs=10)
    assert (tmp_path / "log").read_text() == "said by Python\nsaid by native code\n"
    assert (first["importer"] == second["importer"]) == (method == "fork")


def test_only_a_fault_of_native_code_is_a_crash(call, tmp_path):
    for conduct, kind, message in [
        ({"end": "refuse"}, InputError, "^not this model$"),
        ({"end": "sys.exit"}, EdgeproofError, "stage failed: SystemExit: 3"),
        ({"end": "exit"}, EdgeproofError, "stage exited early, with status 3"),
        ({"signal": signal.SIGSEGV}, Crash, "crashed with SIGSEGV: said by native code$"),
        ({"signal": signal.SIGILL}, EdgeproofError, r"killed \(SIGILL\) at \d\d MB\.$"),
        ({"signal": 9, "hold_mb": 200}, EdgeproofError, r"\(SIGKILL\) at 2\d\d MB.*memory"),
        ({"end": "raise"}, EdgeproofError, "stage failed: KeyError: 'lost' The log is"),
    ]:
        with pytest.raises(EdgeproofError, match=message) as caught:
            call(**conduct)
        assert caught.type is kind
    assert 'raise KeyError("lost")' in (tmp_path / "log").read_text()


def test_a_function_that_cannot_be_imported_says_why(tmp_path):
    with pytest.raises(EdgeproofError, match="No module named 'absent'"):
        Children("absent:function").call("stage", Conduct(), tmp_path, tmp_path / "log", 15)


def test_a_time_out_kills_grandchildren(call, brood, family, tmp_path):
    minutes = 0.005
    while not (tmp_path / "seen.json").exists():  # A slow machine needs longer to start them.
        with pytest.raises(EdgeproofError, match=r"stage timed out.*timeout_minutes"):
            call(minutes := 2 * minutes, grandchildren=brood, end="hang")
    eventually(lambda: not sleepers(family), 60)


def test_a_stage_that_is_killed_leaves_no_grandchildren(call, method, brood, family):
    with pytest.raises(EdgeproofError, match="SIGKILL"):
        call(grandchildren=brood if method == "fork" else ["orphan"], signal=signal.SIGKILL)
    eventually(lambda: not sleepers(family), 60)


def test_calls_run_side_by_side_and_stopping_kills_them_all(
    children, call, brood, family, tmp_path_factory
):
    folders = [tmp_path_factory.mktemp("call") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(call, 15, each, grandchildren=brood, end="hang") for each in folders]
        eventually(lambda: sleepers(family) == 2 * len(brood), 120)
        children.stop()
    assert [str(each.exception()) for each in calls] == ["stage was stopped."] * 2
    eventually(lambda: not family.alive(), 60)
    assert call().peak_mb > 10


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(script, stop, brood, family):
    with script(grandchildren=brood, end="hang") as caller:
        eventually(lambda: sleepers(family) == len(brood), 120)
        caller.send_signal(stop)
    eventually(lambda: not family.alive(), 60)


def test_a_script_with_no_guard_runs_once_and_keeps_its_multiprocessing(script):
    with script() as caller:
        assert caller.stdout.read() == b"main\n"
    assert caller.returncode == 0
