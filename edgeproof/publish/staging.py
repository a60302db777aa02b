"""Uploads read a private copy that has been hashed, since the original can change under them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from filelock import FileLock, Timeout

from edgeproof.errors import PublishError
from edgeproof.publish.store import changed
from edgeproof.records.base import sha256
from edgeproof.records.manifest import File
from edgeproof.workspace import Workspace


@contextmanager
def staging_folder(workspace: Workspace) -> Iterator[Path]:
    uploads = workspace.folder("uploads")
    with workspace.lock("uploads"):
        for left in uploads.iterdir():
            with suppress(Timeout), FileLock(left / "lock").acquire(blocking=False):
                shutil.rmtree(left, ignore_errors=True)  # Its process was killed.
        folder = Path(mkdtemp(dir=uploads))
        held = FileLock(folder / "lock").acquire()
    try:
        with held, TemporaryDirectory(dir=folder) as files:
            yield Path(files)
    finally:
        with workspace.lock("uploads"):
            shutil.rmtree(folder, ignore_errors=True)


def checked_copy(path: Path, file: File, folder: Path) -> Path:
    copy = folder / file.sha256
    try:
        shutil.copyfile(path, copy)
    except FileNotFoundError:
        raise changed(path) from None
    except OSError as error:
        raise PublishError(
            f"Cannot copy {path} to {folder} for its upload: {error.strerror}. "
            "Free some space with `edgeproof gc`, and run again."
        ) from None
    if sha256(copy) != file.sha256:
        raise changed(path)
    return copy
