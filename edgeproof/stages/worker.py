"""Run a function in a child process, with a time limit.

Importing torch and transformers takes longer than most stages do. So a worker imports them once,
and forks for each call: the stage's memory is returned when it ends, and its death fails one job.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

from edgeproof.errors import EdgeproofError, InputError
from edgeproof.records.base import Record
from edgeproof.workspace import Usage

TUNING = {
    # OpenMP's long default spin makes a stage many times slower on a machine that is busy.
    "GOMP_SPINCOUNT": "20000",
    # Huge pages: a large vocabulary's logits otherwise spend a third of their time in page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}


class Call(Record):
    argument: str
    folder: Path
    log: Path
    timeout_seconds: float
    environment: dict[str, str]
    directory: Path


class Ending(Record):
    kind: Literal["done", "refused", "raised", "timeout", "signal"]
    message: str = ""
    usage: Usage = Usage()


class Crash(EdgeproofError):
    """Native code aborted or faulted."""


_lock = threading.Lock()
_idle: list[subprocess.Popen[bytes]] = []
_all: list[subprocess.Popen[bytes]] = []


def _start() -> subprocess.Popen[bytes]:
    # Its own session keeps Ctrl-C from it. It ends, with its children, when its input closes.
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "edgeproof.stages.forker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env=TUNING | dict(os.environ),
        start_new_session=True,
    )
    _all.append(worker)
    return worker


def warm_up() -> None:
    with _lock:
        if not _idle:
            _idle.append(_start())


@atexit.register
def stop_workers() -> None:
    with _lock:
        workers, _all[:], _idle[:] = list(_all), [], []
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.wait()


def call(name: str, argument: Record, folder: Path, log: Path, timeout_minutes: float) -> Usage:
    """Run `edgeproof.stages.compute.perform` in a child, which writes into `folder`."""
    request = Call(
        argument=argument.model_dump_json(),
        folder=folder,
        log=log,
        timeout_seconds=60 * timeout_minutes,
        environment=dict(os.environ),
        directory=Path.cwd(),
    )
    with _lock:
        _idle[:] = [worker for worker in _idle if worker.poll() is None]
        worker = _idle.pop() if _idle else _start()
    assert worker.stdin and worker.stdout  # noqa: PT018
    reply = b""
    try:
        with suppress(BrokenPipeError):
            worker.stdin.write(request.model_dump_json().encode() + b"\n")
            reply = worker.stdout.readline()
    finally:
        if not reply:
            worker.terminate()
    if not reply:
        raise EdgeproofError(f"{name} was stopped: its worker ended with status {worker.wait()}.")
    with _lock:
        _idle.append(worker)

    ending = Ending.model_validate_json(reply)
    match ending.kind:
        case "done":
            return ending.usage
        case "refused":
            raise InputError(ending.message)
        case "timeout":
            raise EdgeproofError(
                f"{name} timed out after {timeout_minutes:g} minutes. Raise timeout_minutes."
            )
        case "signal" if ending.message in (signal.SIGKILL.name, signal.SIGTERM.name):
            raise EdgeproofError(
                f"{name} was killed ({ending.message}) at {ending.usage.peak_mb:.0f} MB, maybe for "
                "lack of memory. Free some, or lower `parallel`, and run again."
            )
        case "signal":
            raise Crash(f"{name} crashed with {ending.message}: {_last_line(log)}")
    raise EdgeproofError(f"{name} failed: {ending.message} The log is {log}")


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
