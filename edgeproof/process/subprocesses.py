"""The one way to start another program. None outlives the call or the block that started it."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from edgeproof.errors import RunnerError
from edgeproof.process import call_main, lifeline
from edgeproof.process.signals import check_not_killed, kill_tree

Command = Sequence[object]
PYTHON = (sys.executable, "-P")
"""With no folder of the user's on its path."""


class Subprocess:
    """A program that runs until `stop`, or the end of a `with` block.

    Unless it is given `stdin`, that is a pipe which we hold, and which closes however we die.
    """

    def __init__(
        self,
        command: Command,
        log: Path,
        *,
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdin: int | None = None,
        stdout: Path | None = None,
        descriptors: Sequence[int] = (),
        own_group: bool = False,
        grace_seconds: float = 0,
    ) -> None:
        """All output is added to `log`, unless `stdout` takes its part.

        One with its `own_group` gets no Ctrl-C, and takes that whole group with it when stopped.
        """
        self.log = log
        self.own_group = own_group
        self.grace_seconds = grace_seconds
        reader, writer = os.pipe()
        self.pipe = open(writer, "wb", buffering=0)  # noqa: SIM115
        with ExitStack() as files:
            files.callback(os.close, reader)
            errors = files.enter_context(log.open("ab"))
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=environment,
                cwd=cwd,
                stdin=reader if stdin is None else stdin,
                stdout=files.enter_context(stdout.open("wb")) if stdout else errors,
                stderr=errors,
                pass_fds=descriptors,
                start_new_session=own_group,
            )

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def wait(self, seconds: float | None) -> int | None:
        """Its exit status, which is negative for a signal. None if it still runs after so long."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    def last_lines(self, count: int = 1) -> str:
        return " ".join(self.log.read_text(errors="replace").strip().splitlines()[-count:])

    def stop(self) -> None:
        """Close its pipe, give it its time of grace, and then kill it with all that it started."""
        was_alive = self.alive
        with suppress(BrokenPipeError, ValueError), self.pipe:
            self.pipe.write(b"!")  # Closing is not enough if this process has forked.
        if self.wait(self.grace_seconds) is None:
            kill_tree(self.pid)
            self.process.wait()
        elif was_alive and self.own_group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def start_module(
    command: Command,
    log: Path,
    environment: Mapping[str, str],
    grace_seconds: float,
    descriptors: Sequence[int] = (),
    cwd: Path | None = None,
) -> Subprocess:
    """Start a Python module, named first in `command`, which ends even if we are killed."""
    return Subprocess(
        [*PYTHON, "-m", lifeline.__name__, grace_seconds, *command],
        log,
        environment=environment,
        cwd=cwd or log.parent,
        descriptors=descriptors,
        own_group=True,
        grace_seconds=grace_seconds,
    )


@dataclass(frozen=True)
class Finished:
    status: int | None
    """Negative for a signal, and None if it ran out of time."""
    output: str
    errors: str

    def check(self, name: str, cause: str | None = None) -> None:
        """Raise if a runtime failed on a file. `cause` is a pattern for the log's telling line."""
        if self.status == 0:
            return
        check_not_killed(name, self.status or 0)
        causes = re.findall(cause, self.errors) if cause else []
        last_line = self.errors.strip().rpartition("\n")[2]
        said = " ".join(dict.fromkeys([*causes[:1], last_line]))
        raise RunnerError(f"{name} ended with status {self.status}: {said}")


def run(
    command: Command,
    *,
    environment: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    seconds: float | None = None,
) -> Finished:
    """Run a program to its end, with no input. One that cannot start has a shell's status, 127."""
    with TemporaryDirectory() as name, open(os.devnull, "rb") as nothing:
        output = Path(name, "output")
        errors = Path(name, "errors")
        try:
            child = Subprocess(
                command,
                errors,
                environment=environment,
                cwd=cwd,
                stdin=nothing.fileno(),
                stdout=output,
            )
        except OSError as error:
            return Finished(127, "", str(error))
        with child:
            status = child.wait(seconds)
        return Finished(
            status, output.read_text(errors="replace"), errors.read_text(errors="replace")
        )


def call(
    name: str, function: Callable[..., object], *arguments: object, cause: str | None = None
) -> Any:
    """What a function returns in a new interpreter. Its arguments and its result are JSON values.

    That is for a runtime which may abort, prints by itself, or whose memory is measured.
    """
    with TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.json")
        exchange.write_text(json.dumps(arguments))
        target = f"{function.__module__}:{function.__qualname__}"
        run([*PYTHON, "-m", call_main.__name__, target, exchange]).check(name, cause)
        return json.loads(exchange.read_bytes())
