"""Give each connection that arrives on standard input a supervisor, which runs its `Call`."""

import ctypes
import gc
import os
import resource
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing import Process, get_start_method, set_start_method
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import psutil

from edgeproof.errors import EdgeproofError, InputError, describe
from edgeproof.process.memory import peak_mb
from edgeproof.process.signals import death, kill_tree
from edgeproof.workspace import Usage

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


class Call(NamedTuple):
    name: str
    argument: str
    folder: Path
    log: Path
    minutes: float
    environment: dict[str, str]
    directory: Path


def _prctl(option: int, value: int) -> None:
    if get_start_method() == "fork":  # Which only Linux uses.
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _child(function: str, call: Call, answer: Connection) -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        os.environ.clear()
        os.environ.update(call.environment)
        os.chdir(call.directory)
        os.dup2(os.open(call.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 1)
        os.dup2(1, 2)
        sys.stdout = sys.stderr  # Which holds no line back.
        resolve_name(function)(call.argument, call.folder)
        answer.send(None)
    except InputError as error:
        answer.send(InputError(str(error)[:2000]))
    except BaseException as error:
        with suppress(OSError):
            traceback.print_exc()
        cause = describe(error)[:2000]
        answer.send(EdgeproofError(f"{call.name} failed: {cause} The log is {call.log}"))


def _supervise(function: str, caller: Connection) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children.
    call = caller.recv()
    answers, answer = Pipe()
    started = time.monotonic()
    child = Process(target=_child, args=(function, call, answer))
    child.start()
    ready = wait([answers, child.sentinel, caller], 60 * call.minutes)
    answered = answers in ready
    error = answers.recv() if answered else None
    while left := psutil.Process().children():
        for each in left:
            kill_tree(each.pid)
        child.join()
        psutil.wait_procs(left)
    peak = round(peak_mb(resource.getrusage(resource.RUSAGE_CHILDREN)))
    if not ready:
        error = EdgeproofError(
            f"{call.name} timed out after {call.minutes:g} minutes. Raise timeout_minutes."
        )
    elif not answered:
        error = death(call.name, child.exitcode or 0, peak, call.log)
    with suppress(OSError):
        caller.send(error or Usage(seconds=round(time.monotonic() - started, 2), peak_mb=peak))
    os.killpg(0, signal.SIGKILL)  # On macOS, the orphans in our group.


def main(start_method: str, function: str) -> None:
    set_start_method(start_method)
    os.chdir("/")  # The caller's directory may be removed.
    if start_method == "fork":
        gc.disable()
        with suppress(Exception):  # Each child meets it again, and reports it.
            resolve_name(function)
        gc.freeze()  # Or each child's collector would copy every page of the imports.
        gc.enable()
    calls = Connection(0)
    while True:
        with Connection(recv_handle(calls)) as caller:
            Process(target=_supervise, args=(function, caller)).start()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    finally:
        os._exit(0)  # The caller is gone, and tearing torch down takes seconds.
