"""Child processes that end when their parent does, however it dies."""

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path


class Tethered:
    """A module run in a process group of its own. Its standard input is a pipe that we hold."""

    def __init__(
        self,
        command: Sequence[object],
        grace_seconds: float,
        environment: Mapping[str, str],
        log: Path,
        descriptors: Sequence[int] = (),
        cwd: Path | None = None,
    ) -> None:
        self.log = log
        reader, self.pipe = os.pipe()
        with log.open("ab") as output, open(reader, "rb") as lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(grace_seconds), *map(str, command)],
                env=environment,
                cwd=cwd or log.parent,
                stdin=lifeline,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        running = self.alive
        with suppress(BrokenPipeError):
            os.write(self.pipe, b"!")  # Closing is not enough if this process has forked.
        os.close(self.pipe)
        self.process.wait()
        if running:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)


def _follow_parent(pipe: int, grace_seconds: float) -> None:
    """When the pipe closes, ask this process to stop, and then kill its whole group."""
    os.read(pipe, 1)
    if grace_seconds:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_seconds)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _, grace, *sys.argv = sys.argv
    threading.Thread(target=_follow_parent, args=(os.dup(0), float(grace)), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
