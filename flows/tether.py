"""Child processes that end when their parent does, however it dies."""

import os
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
        module: str,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        log: Path,
        descriptors: Sequence[int] = (),
        cwd: Path | None = None,
    ) -> None:
        self.log = log
        reader, self.pipe = os.pipe()
        with log.open("ab") as output, open(reader, "rb") as lifeline:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, arguments)],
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


def follow_parent(grace_seconds: float) -> None:
    """In a tethered child: when the pipe closes, ask to stop, and then kill the whole group."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        if grace_seconds:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(grace_seconds)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
