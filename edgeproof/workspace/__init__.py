"""The per-user folder that holds every stage's output, addressed by content."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_data_path
from pydantic import ValidationError

from edgeproof.errors import InputError
from edgeproof.records.base import Record, fingerprint, sha256

FORMAT_VERSION = 1


class Usage(Record):
    seconds: float = 0
    peak_mb: float = 0


class Seal(Record):
    """Written beside an entry once it is complete. An entry without one does not exist."""

    format_version: int = FORMAT_VERSION
    files: dict[str, str]
    usage: Usage


class Entry(Record):
    """A reference to one stage's finished folder."""

    stage: str
    key: str
    folder: Path
    usage: Usage
    cached: bool


def files_in(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder).values())


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def open(cls) -> "Workspace":
        root = Path(os.environ.get("EDGEPROOF_HOME") or user_data_path("edgeproof"))
        workspace = cls(root.expanduser().resolve())
        try:
            workspace.folder("stages")
        except OSError as error:
            raise InputError(
                f"Cannot use {root} as the workspace: {error.strerror}. "
                "Set EDGEPROOF_HOME to a writable folder."
            ) from None
        return workspace

    def folder(self, name: str) -> Path:
        path = self.root / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def lock(self, name: str) -> FileLock:
        return FileLock(self.folder("locks") / f"{name}.lock")

    def digest(self, path: Path) -> str:
        """A file's SHA-256, read again only when the file has been written to."""
        stat = path.stat()
        # Unlike the modification time, the change time cannot be set back by `cp -p` or `rsync`.
        identity = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = self.folder("digests") / fingerprint(identity)
        digest = memo.read_text(errors="replace") if memo.exists() else ""
        if len(digest) != 64:
            digest = sha256(path)
            # A second write within one tick of the file system's clock would go unseen.
            if time.time() - stat.st_ctime > 2:
                memo.write_text(digest)
        return digest

    def digests(self, folder: Path) -> dict[str, str]:
        return {name: self.digest(path) for name, path in files_in(folder).items()}

    def place(self, stage: str, key: str) -> Path:
        """Where an entry is, or will be."""
        return self.root / "stages" / stage / key

    def find(self, stage: str, key: str) -> Entry | None:
        """The entry, if it is complete and every file is as it was sealed."""
        folder = self.place(stage, key)
        try:
            seal = Seal.read(folder.with_suffix(".json"))
            if self.digests(folder) != seal.files:
                return None
        except (FileNotFoundError, ValidationError, UnicodeDecodeError):
            return None
        return Entry(stage=stage, key=key, folder=folder, usage=seal.usage, cached=True)

    def make(self, stage: str, key: str, build: Callable[[Path], Usage]) -> Entry:
        """Return the entry, first calling `build` on an empty folder if there is none."""
        folder = self.place(stage, key)
        folder.parent.mkdir(parents=True, exist_ok=True)
        seal, partial = folder.with_suffix(".json"), folder.with_suffix(".partial")
        with self.lock(f"{stage}-{key}"):
            if entry := self.find(stage, key):
                seal.touch()  # Collection goes by last use.
                return entry
            seal.unlink(missing_ok=True)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                usage = build(partial)
                shutil.rmtree(folder, ignore_errors=True)  # Last: a run may still be reading it.
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            Seal(files=self.digests(folder), usage=usage).write(seal)
        return Entry(stage=stage, key=key, folder=folder, usage=usage, cached=False)

    def discard(self, stage: str, key: str) -> None:
        """Have the next `make` build again. Waits for a running build, and spares its readers."""
        with self.lock(f"{stage}-{key}"):
            self.place(stage, key).with_suffix(".json").unlink(missing_ok=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep collection away from every entry that is used inside this block."""
        runs = self.folder("runs")
        mark = runs / fingerprint(os.getpid(), time.time_ns())
        held = FileLock(mark.with_suffix(".lock"))
        with self.lock("collect"):
            held.acquire()
            mark.touch()
        try:
            yield
        finally:
            mark.unlink()
            held.release()

    def collect(self, max_age_seconds: float | None, max_bytes: float | None) -> tuple[int, int]:
        """Remove the least recently used entries. Returns how many, and the bytes freed."""
        with self.lock("collect"):
            protected_since = min(self._running_since(), default=float("inf"))
            before = self._stored_bytes()
            entries = {path.with_suffix("") for path in self.folder("stages").glob("*/*")}
            removed = 0
            for folder in sorted(entries, key=_last_use):
                try:
                    with self.lock(f"{folder.parent.name}-{folder.name}").acquire(blocking=False):
                        used = _last_use(folder)
                        old = max_age_seconds is not None and time.time() - used > max_age_seconds
                        over = max_bytes is not None and self._stored_bytes() > max_bytes
                        if used < protected_since and (old or over or not used):
                            _remove(folder)
                            removed += 1
                except Timeout:
                    continue  # It is being built.
            return removed, max(0, before - self._stored_bytes())

    def _running_since(self) -> Iterator[float]:
        for lock in self.folder("runs").glob("*.lock"):
            mark = lock.with_suffix("")
            try:
                with FileLock(lock).acquire(blocking=False):
                    mark.unlink(missing_ok=True)  # Its process was killed.
            except Timeout:
                with suppress(FileNotFoundError):
                    yield mark.stat().st_mtime

    def _stored_bytes(self) -> int:
        """A package shares its model file with the stage that made it: count each inode once."""
        sizes = {}
        for path in self.folder("stages").glob("*/*/**/*"):
            with suppress(FileNotFoundError):  # A running stage renames its folder.
                stat = path.stat()
                sizes[stat.st_ino] = stat.st_size
        return sum(sizes.values())


def _last_use(folder: Path) -> float:
    seal = folder.with_suffix(".json")
    return seal.stat().st_mtime if seal.exists() else 0


def _remove(folder: Path) -> None:
    folder.with_suffix(".json").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(folder.with_suffix(".partial"), ignore_errors=True)
