"""Remove the entries that are old or over a size, but none that a run is using."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from edgeproof.records.base import fingerprint
from edgeproof.workspace.entries import partial_of, read_seal, seal_of


class Folders(Protocol):
    """What collection needs of a workspace."""

    def folder(self, name: str) -> Path: ...

    def lock(self, name: str) -> FileLock: ...


KEY = re.compile(r"[0-9a-f]{24}")


@contextmanager
def in_use(workspace: Folders) -> Iterator[None]:
    mark = workspace.folder("runs") / fingerprint(os.getpid(), time.time_ns())
    held = FileLock(mark.with_suffix(".lock"))
    with workspace.lock("collect"):
        held.acquire()
        mark.touch()
    try:
        yield
    finally:
        mark.unlink()
        held.release()


def collect(
    workspace: Folders,
    max_age_seconds: float | None,
    max_bytes: float | None,
    others: Mapping[Path, Callable[[], bool]],
) -> tuple[int, int]:
    with workspace.lock("collect"):
        protected_since = min(_running_since(workspace.folder("runs")), default=float("inf"))
        entries = _entries(workspace.folder("stages")) | set(others)

        def last_use(folder: Path) -> float:
            return _modified(folder if folder in others else seal_of(folder))

        def is_due(folder: Path) -> bool:
            used = last_use(folder)
            old = max_age_seconds is not None and time.time() - used > max_age_seconds
            over = max_bytes is not None and _stored_bytes(entries) > max_bytes
            return used < protected_since and (old or over or not used)

        before = _stored_bytes(entries)
        removed = 0
        for folder in sorted(entries, key=last_use):
            if folder in others:
                removed += is_due(folder) and others[folder]()
                continue
            lock = workspace.lock(f"{folder.parent.name}-{folder.name}")
            with suppress(Timeout), lock.acquire(blocking=False):  # Unless it is being built.
                if is_due(folder):
                    seal_of(folder).unlink(missing_ok=True)
                    shutil.rmtree(folder, ignore_errors=True)
                    shutil.rmtree(partial_of(folder), ignore_errors=True)
                    removed += 1
        return removed, max(0, before - _stored_bytes(entries))


def _entries(stages: Path) -> set[Path]:
    """What has a seal, or is named by a key and never got one. The rest is somebody else's."""
    folders = {
        path.with_suffix("") if path.suffix in (".json", ".partial") else path
        for path in stages.glob("*/*")
    }
    return {folder for folder in folders if KEY.fullmatch(folder.name) or read_seal(folder)}


def _running_since(runs: Path) -> Iterator[float]:
    for lock in runs.glob("*.lock"):
        mark = lock.with_suffix("")
        if not KEY.fullmatch(mark.name):
            continue
        try:
            with FileLock(lock).acquire(blocking=False):
                mark.unlink(missing_ok=True)  # Its process was killed.
        except Timeout:
            with suppress(FileNotFoundError):
                yield mark.stat().st_mtime


def _stored_bytes(entries: set[Path]) -> int:
    """A package shares its model file with the stage that made it: count each inode once."""
    sizes = {}
    for folder in (*entries, *map(partial_of, entries)):
        with suppress(FileNotFoundError):  # A running stage renames its folder.
            for path in folder.rglob("*"):
                stat = path.lstat()
                sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0
