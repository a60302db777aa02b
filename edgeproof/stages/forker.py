"""The worker process: reads a `Call` a line, forks for it, and answers with an `Ending`."""

import gc
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from edgeproof.errors import InputError, describe
from edgeproof.process.memory import peak_mb
from edgeproof.stages.worker import Call, Ending
from edgeproof.workspace import Usage

Perform = Callable[[str, Path], None]


def _child(call: Call, perform: Perform, report: int, lifeline: int) -> NoReturn:
    def die_with_parent() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    ending = Ending(kind="done")
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=die_with_parent, daemon=True).start()
        os.environ.clear()
        os.environ.update(call.environment)
        os.chdir(call.directory)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(call.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        for stream in (1, 2):
            os.dup2(log, stream)
        perform(call.argument, call.folder)
    except InputError as error:
        ending = Ending(kind="refused", message=str(error)[:2000])
    except BaseException as error:
        with suppress(OSError):
            traceback.print_exc()
        ending = Ending(kind="raised", message=describe(error)[:2000])
    finally:
        os.write(report, ending.model_dump_json().encode())
        os._exit(0)


def _run(call: Call, perform: Perform, replies: int) -> Ending:
    started = time.monotonic()
    (listen, report), (lifeline, held) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        for unused in (held, listen, replies):
            os.close(unused)
        _child(call, perform, report, lifeline)
    os.close(report)
    os.close(lifeline)
    try:
        ready, _, _ = select.select([listen, 0], [], [], call.timeout_seconds)
        if 0 in ready:
            sys.exit()  # The caller is gone.
        answer = os.read(listen, 1 << 16) if ready else b""
    finally:
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
        _, status, resources = os.wait4(pid, 0)
        os.close(listen)
        os.close(held)
    usage = Usage(seconds=round(time.monotonic() - started, 2), peak_mb=round(peak_mb(resources)))
    if answer:
        return Ending.model_validate_json(answer).but(usage=usage)
    if not ready:
        return Ending(kind="timeout", usage=usage)
    cause = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "an early exit"
    return Ending(kind="signal", message=cause, usage=usage)


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not reach the caller's pipe.
    gc.disable()
    try:
        from edgeproof.stages.compute import perform
    except Exception as error:
        problem = error

        def perform(argument: str, folder: Path) -> None:
            raise problem

    gc.freeze()  # Or each child's collector would copy every page of the imports.
    gc.enable()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for line in sys.stdin.buffer:
        ending = _run(Call.model_validate_json(line), perform, replies)
        os.write(replies, ending.model_dump_json().encode() + b"\n")


if __name__ == "__main__":
    try:
        main()
    finally:
        os._exit(0)  # Tearing torch down takes seconds, and the caller is waiting.
