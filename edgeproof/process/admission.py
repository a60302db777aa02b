"""Start jobs in the order they came, each once its memory fits, across the runs of a workspace."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, count
from pathlib import Path
from threading import Event

import psutil

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import EdgeproofError, InputError
from edgeproof.records.base import Record
from edgeproof.workspace import Workspace

CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
POLL_SECONDS = 0.2
SILENT_POLLS = 50


class Capacity(Record):
    """What all running jobs may use together."""

    memory_bytes: int
    parallel: int

    @classmethod
    def of(cls, pipeline: Pipeline) -> "Capacity":
        return cls(
            memory_bytes=int(pipeline.memory_gb * 1e9) if pipeline.memory_gb else machine_memory(),
            parallel=pipeline.parallel or max(1, (os.cpu_count() or 1) // 4),
        )

    def at_once(self, memory_bytes: list[int]) -> int:
        """The most of these jobs that can run together."""
        totals = accumulate(sorted(memory_bytes)[: self.parallel])
        return max(1, sum(total <= self.memory_bytes for total in totals))


@dataclass(frozen=True, order=True)
class Ticket:
    """A place in the queue: a file that stays locked for as long as its holder lives."""

    number: int
    memory_bytes: int
    running: bool


def machine_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # A cgroup with no limit says "max".
            limits.append(int(path.read_text()))
    return int(min(limits))


def check_fits(memory_bytes: int, capacity: Capacity) -> None:
    if memory_bytes > capacity.memory_bytes:
        raise InputError(
            f"This job needs about {memory_bytes / 1e9:.3g} GB of memory, and the limit is "
            f"{capacity.memory_bytes / 1e9:.3g} GB. Use a shorter context or a larger machine, "
            "or raise memory_gb in the pipeline file."
        )


@contextmanager
def admitted(
    memory_bytes: int,
    capacity: Capacity,
    workspace: Workspace,
    stopping: Event,
    on_long_wait: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Wait for room, and hold it until the block ends or this process dies."""
    check_fits(memory_bytes, capacity)
    queue = workspace.folder("admission")
    with workspace.lock("admission"):
        number = max((ticket.number for ticket in _tickets(queue)), default=0) + 1
        held = (queue / f"{number}-{memory_bytes}").open("wb", buffering=0)
        fcntl.flock(held, fcntl.LOCK_EX)
    with held:
        for polls in count():
            with workspace.lock("admission"):
                ahead = [t.memory_bytes for t in _tickets(queue) if t.running or t.number < number]
                fits = sum(ahead) + memory_bytes <= capacity.memory_bytes
                if fits and len(ahead) < capacity.parallel:
                    held.truncate(1)  # Marks it as running, even on a full disk.
                    break
            if polls == SILENT_POLLS:
                on_long_wait()
            if stopping.wait(POLL_SECONDS):
                raise EdgeproofError("The run was stopped before this job started.")
        yield


def _tickets(queue: Path) -> Iterator[Ticket]:
    for path in queue.glob("[0-9]*-[0-9]*"):
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                number, memory_bytes = map(int, path.name.split("-"))
                yield Ticket(number, memory_bytes, running=path.stat().st_size > 0)
            else:
                path.unlink()  # Its job has ended, or its process was killed.
