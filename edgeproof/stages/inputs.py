"""The users' files behind a job's keys. What a stage made of other bytes must not be kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from edgeproof.errors import InputError
from edgeproof.workspace import Workspace, stamp


@contextmanager
def unchanged(digests: Mapping[Path, str], workspace: Workspace) -> Iterator[None]:
    """Raise unless each file has its digest, and nothing writes to it inside this block.

    That holds for a file that is put back in time too, and comes before any error that it caused.
    """
    before = {path: stamp(path) for path in digests}
    for path, digest in digests.items():
        if before[path] is None or workspace.digest(path) != digest:
            raise _changed(path)
    try:
        yield
    except Exception:
        _compare(before)
        raise
    _compare(before)


def _compare(stamps: Mapping[Path, object]) -> None:
    for path, before in stamps.items():
        if stamp(path) != before:
            raise _changed(path) from None


def _changed(path: Path) -> InputError:
    return InputError(f"{path} changed during the run. Run again when nothing is writing to it.")
