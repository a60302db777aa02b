"""Call a function in a child process, so that its memory is returned and its death fails one job.

A `multiprocessing` child of the caller's own would run the user's main module again, fix their
start method, and be refused in a daemon. So a launcher, which is a new interpreter, starts it.
"""

import atexit
import os
import sys
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from threading import RLock

from edgeproof.errors import EdgeproofError
from edgeproof.process import launcher
from edgeproof.process.count import COUNT, OnCount, Watcher
from edgeproof.process.subprocesses import PYTHON, Subprocess
from edgeproof.records.base import Record
from edgeproof.workspace import Usage

START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # macOS cannot fork after torch.
TUNING = {
    # OpenMP's long default spin makes a stage many times slower on a machine that is busy.
    "GOMP_SPINCOUNT": "20000",
    # Huge pages: a large vocabulary's logits otherwise spend a third of their time in page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
    # Asking for a GPU otherwise starts its driver, which a forked child can then not use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


class Children:
    """Calls of `module:function`, which takes a record as JSON and a folder to write into."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.lock = RLock()
        self.launcher: Subprocess | None = None
        atexit.register(self.stop)

    def warm_up(self) -> None:
        """Import the function in the background, which takes longer than most stages do."""
        with self.lock:
            if not self.launcher or not self.launcher.alive:
                self.calls, theirs = Pipe()
                with theirs:
                    self.launcher = Subprocess(
                        [*PYTHON, "-m", launcher.__name__, START_METHOD, self.function],
                        log=Path(os.devnull),
                        environment=TUNING | dict(os.environ),
                        stdin=theirs.fileno(),
                        own_group=True,  # Ctrl-C is the caller's to handle.
                    )

    def call(
        self,
        name: str,
        argument: Record,
        folder: Path,
        log: Path,
        minutes: float,
        on_count: OnCount | None = None,
    ) -> Usage:
        text = argument.model_dump_json()
        environment = TUNING | dict(os.environ)
        ours, theirs = Pipe()
        with ours:  # Closing it, as Ctrl-C or our death does, kills the child.
            try:
                with theirs, self.lock:
                    self.warm_up()
                    send_handle(self.calls, theirs.fileno(), 0)
                ours.send(launcher.Call(name, text, folder, log, minutes, environment, Path.cwd()))
                watcher = Watcher(folder, on_count) if on_count else None
                while watcher and not ours.poll(0.25):
                    watcher.look()
                ending: Usage | EdgeproofError = ours.recv()
            except (EOFError, ConnectionError):
                raise EdgeproofError(f"{name} was stopped.") from None
        (folder / COUNT).unlink(missing_ok=True)
        if isinstance(ending, EdgeproofError):
            raise ending
        return ending

    def stop(self) -> None:
        """Kill every running call, with all that it started."""
        with self.lock:
            if self.launcher:
                self.launcher.stop()
