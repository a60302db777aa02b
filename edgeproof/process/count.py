"""How many rows a child has done, on their way to a progress bar."""

from collections.abc import Callable
from pathlib import Path

OnCount = Callable[[int, int], object]
COUNT = "count"


class Counted(str):
    """A step's name, with how many of its rows are done."""

    done: int
    total: int

    def __new__(cls, step: str, done: int, total: int) -> "Counted":
        counted = super().__new__(cls, step)
        counted.done = done
        counted.total = total
        return counted


def counter(folder: Path) -> OnCount:
    """For the child, which is writing into `folder`."""
    return lambda done, total: (folder / COUNT).write_text(f"{done} {total}")


def pass_on(folder: Path, on_count: OnCount) -> None:
    """Each count once."""
    path = folder / COUNT
    words = path.read_text().split() if path.exists() else []
    if len(words) == 2:
        path.unlink()
        on_count(*map(int, words))
