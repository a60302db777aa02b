"""The per-user folder that holds every stage's output, addressed by content."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from edgeproof.errors import InputError
from edgeproof.records.base import fingerprint, sha256
from edgeproof.text.locations import typed_path
from edgeproof.workspace import collection
from edgeproof.workspace.entries import Entry, Seal, Usage, partial_of, read_seal, seal_of

__all__ = ["Entry", "Usage", "Workspace", "files_in", "size_of", "stamp"]


def files_in(folder: Path) -> dict[str, Path]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder).values())


def stamp(path: Path) -> tuple[int, ...] | None:
    """What any write to a file changes. None if there is no such file."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    # Unlike the modification time, the change time cannot be set back by `cp -p` or `rsync`.
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def open(cls) -> "Workspace":
        root = typed_path(os.environ.get("EDGEPROOF_HOME") or user_data_path("edgeproof"))
        workspace = cls(root.resolve())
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
        changed_at = path.stat().st_ctime
        identity = stamp(path)
        memo = self.folder("digests") / fingerprint(identity)
        digest = memo.read_text(errors="replace") if memo.exists() else ""
        if len(digest) != 64:
            digest = sha256(path)
            # A second write within one tick of the file system's clock would go unseen.
            if time.time() - changed_at > 2 and stamp(path) == identity:
                memo.write_text(digest)
        return digest

    def digests(self, folder: Path) -> dict[str, str]:
        return {name: self.digest(path) for name, path in files_in(folder).items()}

    def place(self, stage: str, key: str) -> Path:
        """Where an entry is, or will be."""
        return self.root / "stages" / stage / key

    def find(self, stage: str, key: str, needs: Mapping[str, str] = {}) -> Entry | None:
        """The entry, if it is complete and every file is as it was sealed.

        `needs` has the key of each entry that it is made from. If one of those was made again and
        came out otherwise, as rounding can cause, this one is out of date.
        """
        folder = self.place(stage, key)
        seal = read_seal(folder)
        try:
            if not seal or self.digests(folder) != seal.files:
                return None
        except FileNotFoundError:
            return None
        if not self._contents(needs).items() <= seal.made_from.items():
            return None
        return Entry(stage=stage, key=key, folder=folder, usage=seal.usage, cached=True)

    def make(
        self, stage: str, key: str, build: Callable[[Path], Usage], needs: Mapping[str, str] = {}
    ) -> Entry:
        """Return the entry, first calling `build` on an empty folder if there is none."""
        folder = self.place(stage, key)
        folder.parent.mkdir(parents=True, exist_ok=True)
        seal = seal_of(folder)
        partial = partial_of(folder)
        with self.lock(f"{stage}-{key}"):
            entry = self.find(stage, key, needs)
            if entry:
                seal.touch()  # Collection goes by last use.
                return entry
            made_from = self._contents(needs)
            seal.unlink(missing_ok=True)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                usage = build(partial)
                shutil.rmtree(folder, ignore_errors=True)  # Last: a run may still be reading it.
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            Seal(files=self.digests(folder), usage=usage, made_from=made_from).write(seal)
        return Entry(stage=stage, key=key, folder=folder, usage=usage, cached=False)

    def _contents(self, keys: Mapping[str, str]) -> dict[str, str]:
        """By stage, a digest of the files of each of these entries that exists."""
        seals = {stage: read_seal(self.place(stage, key)) for stage, key in keys.items()}
        return {stage: fingerprint(seal.files) for stage, seal in seals.items() if seal}

    def discard(self, stage: str, key: str) -> None:
        """Have the next `make` build again. Waits for a running build, and spares its readers."""
        with self.lock(f"{stage}-{key}"):
            seal_of(self.place(stage, key)).unlink(missing_ok=True)

    def in_use(self) -> AbstractContextManager[None]:
        """Keep collection away from every entry that is used inside this block."""
        return collection.in_use(self)

    def collect(
        self,
        max_age_seconds: float | None,
        max_bytes: float | None,
        others: Mapping[Path, Callable[[], bool]] = {},
    ) -> tuple[int, int]:
        """Remove the least recently used entries. Returns how many, and the bytes freed.

        `others` are folders under the same rules, each with a call that frees it or declines.
        """
        return collection.collect(self, max_age_seconds, max_bytes, others)
