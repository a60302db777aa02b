"""A release in a plain folder, which is built beside its place and then swapped into it."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from edgeproof.errors import PublishError
from edgeproof.publish.layout import INDEX, Blob, Index, Stored
from edgeproof.publish.store import Change, Head, changed
from edgeproof.publish.swap import exchange
from edgeproof.records.base import sha256
from edgeproof.records.manifest import File
from edgeproof.workspace import Workspace

STATE = ".edgeproof"


class FolderStore:
    depth = 1

    def __init__(self, location: str, workspace: Workspace) -> None:
        self.location = location
        self.workspace = workspace
        self.access_scope = location
        self.folder = Path(location)
        self.state = self.folder.parent / STATE / self.folder.name
        self.next = self.state / "next"
        self.aside = self.state / "aside"
        self.earlier = self.state / "earlier"  # Replaced files and spare copies, by SHA-256.

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PublishError(
                f"Cannot publish to {self.folder}: {error.strerror or error}. "
                "Check the free space and the permissions, and run again."
            ) from None

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        self.state.mkdir(parents=True, exist_ok=True)
        with FileLock(self.state / "lock"):
            if self.aside.exists() and not self.folder.exists():
                self.aside.rename(self.folder)  # A publisher died between its two renames.
            self._clear()
            try:
                yield
            finally:
                self._clear()

    def check_access(self) -> None:
        for path in (self.folder, self.state):
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                raise PublishError(
                    f"Cannot publish to {self.folder}: {nearest} is not a writable folder. "
                    "Choose another target."
                )

    def places(self) -> list[str]:
        found = (path for depth in range(3) for path in self.folder.glob("*/" * depth + INDEX))
        return sorted(str(path.parent) for path in found)

    def head(self) -> Head:
        path = self.folder / INDEX
        if not path.exists():
            return Head()
        index = Index.parse(path.read_bytes(), str(path))
        return Head(index, index.release.id)

    def digests(self, head: Head, names: Collection[str]) -> dict[str, str]:
        paths = {name: self.folder / name for name in names}
        return {name: self.workspace.digest(path) for name, path in paths.items() if path.is_file()}

    def read(self, stored: Stored) -> bytes:
        path = self._path_of(stored)
        return path.read_bytes() if path.is_file() else b""

    def commit(self, head: Head, change: Change) -> list[str]:
        for name in change.write:
            self._write(self.next / name, change.blobs[name])
        self._write(self.next / INDEX, Blob.of(change.index.encode()))
        wanted = {
            file.sha256
            for versions in change.index.history.values()
            for version in versions
            for file in version.release.files.values()
        }
        for each in change.index.withdrawn:  # So that they can still be listed.
            wanted.update(file.sha256 for file in each.version.release.editable.values())
        self.earlier.mkdir(exist_ok=True)
        for name, file in change.index.release.editable.items():
            wanted.add(file.sha256)
            spare = self.earlier / file.sha256
            if not self._is_intact(spare, file):
                spare.unlink(missing_ok=True)
                shutil.copyfile((self.next if name in change.write else self.folder) / name, spare)
        replaced = self.digests(head, [*change.write, *change.delete])
        edits = []
        for name, digest in replaced.items():
            if name in change.edited:
                copy = self.state / "edited" / digest[:12] / name
                edits.append(copy)
                _keep(self.folder / name, copy)
            elif digest in wanted:
                _keep(self.folder / name, self.earlier / digest)
        # Last, so that what the owner has added during the copy comes along.
        self._carry_over({INDEX, *change.write, *change.delete})
        self._swap()
        for path in self.earlier.iterdir():
            if path.name not in wanted:
                path.unlink()
        return [str(path) for path in edits]

    def release_location(self, index: Index) -> str:
        return self.location

    def _path_of(self, stored: Stored) -> Path:
        file = stored.version.release.files.get(stored.name)
        places = [self.folder / stored.name]
        if file:
            places.append(self.earlier / file.sha256)
            now = self.head().index
            files = now.release.files if now else {}
            places += [self.folder / name for name, other in files.items() if other == file]
        return next((path for path in places if file and self._is_intact(path, file)), places[0])

    def _is_intact(self, path: Path, file: File) -> bool:
        return path.is_file() and self.workspace.digest(path) == file.sha256

    def _carry_over(self, leave: set[str]) -> None:
        """Link what stays into the next folder: the owner's files, and unchanged ones."""

        def left(parent: str, names: list[str]) -> list[str]:
            inside = Path(parent).relative_to(self.folder)
            return [name for name in names if (inside / name).as_posix() in leave]

        if not self.folder.exists():
            return
        for name in leave:
            path = self.folder / name
            if path.is_dir() or path.parent.resolve() != path.parent:
                raise PublishError(
                    f"{path} is a folder, or lies behind a link, and the release has a file "
                    "of that name. Move it away, or choose another target."
                )
        shutil.copytree(
            self.folder,
            self.next,
            symlinks=True,
            ignore=left,
            copy_function=_link,
            dirs_exist_ok=True,
        )
        for name in leave:
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # Only a folder that is now empty goes.
                    (self.next / parent).rmdir()

    def _write(self, path: Path, blob: Blob) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        origin = self._path_of(blob.origin) if isinstance(blob.origin, Stored) else blob.origin
        if isinstance(origin, bytes):
            path.write_bytes(origin)
        elif origin.is_file():
            shutil.copyfile(origin, path)  # Not a link: an edit here must not reach the workspace.
        if not path.exists() or sha256(path) != blob.file.sha256:
            raise changed(origin if isinstance(origin, Path) else path)
        with path.open("rb+") as file:
            os.fsync(file.fileno())

    def _swap(self) -> None:
        if not self.folder.exists():
            self.next.rename(self.folder)
        elif not exchange(self.next, self.folder):
            self.folder.rename(self.aside)
            self.next.rename(self.folder)

    def _clear(self) -> None:
        shutil.rmtree(self.next, ignore_errors=True)
        if self.folder.exists():
            shutil.rmtree(self.aside, ignore_errors=True)


def _keep(path: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.unlink(missing_ok=True)
    _link(path, copy)


def _link(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # FAT and some network file systems have no hard links.
        shutil.copy2(source, destination)
