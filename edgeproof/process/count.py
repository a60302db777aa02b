"""How much of its work a child has done, on the way to a progress bar.

A child does one thing, so its loops report here and need no argument for it.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

OnCount = Callable[[float], object]
COUNT = "count"
LEAST_CHANGE = 0.005
REPEAT_SECONDS = 5
T = TypeVar("T")


class Counted(str):
    """A step's name, with the share of its work that is done. That is 0 if it is not known."""

    share: float

    def __new__(cls, step: str, share: float) -> "Counted":
        counted = super().__new__(cls, step)
        counted.share = share
        return counted


@dataclass
class _Work:
    file: Path | None = None
    start: float = 0
    size: float = 1
    written: float = 0


_work = _Work()


@contextmanager
def counting_into(folder: Path) -> Iterator[None]:
    """For the child, which is writing into `folder`."""
    _work.file = folder / COUNT
    _work.start, _work.size, _work.written = 0, 1, 0
    try:
        yield
    finally:
        _work.file = None
        (folder / COUNT).unlink(missing_ok=True)


@contextmanager
def between(start: float, end: float) -> Iterator[None]:
    """What is counted inside is this part of the work around it."""
    around = _work.start, _work.size
    _work.start += start * _work.size
    _work.size *= end - start
    try:
        reached(0, 1)
        yield
        reached(1, 1)
    finally:
        _work.start, _work.size = around


def reached(done: float, total: float) -> None:
    share = _work.start + _work.size * done / (total or 1)
    if _work.file and abs(share - _work.written) >= LEAST_CHANGE:
        _work.file.write_text(f"{share:.4f}\n")
        _work.written = share


def counted(items: Iterable[T], total: int | None = None) -> Iterator[T]:
    """Each item is an equal part of the work. With `total`, they are not read ahead."""
    if total is None:
        items = list(items)
        total = len(items)
    for done, item in enumerate(items):
        reached(done, total)
        yield item


def parts(items: Collection[T]) -> Iterator[T]:
    """As `counted`, for a loop whose body counts too. It must run to its end."""
    for done, item in enumerate(items):
        with between(done / len(items), (done + 1) / len(items)):
            yield item


class Watcher:
    """For the parent: passes on each new count, and the last again while nothing else comes."""

    def __init__(self, folder: Path, on_count: OnCount) -> None:
        self.file = folder / COUNT
        self.on_count = on_count
        self.share = 0.0
        self.passed = time.monotonic()

    def look(self) -> None:
        share = self.share
        with suppress(FileNotFoundError, ValueError):  # It may be half written.
            share = float(self.file.read_text())
        if share != self.share or time.monotonic() - self.passed > REPEAT_SECONDS:
            self.share = share
            self.passed = time.monotonic()
            self.on_count(share)
