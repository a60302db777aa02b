"""What publishing needs from each kind of target."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from edgeproof.errors import PublishError
from edgeproof.publish.artifact import Artifact
from edgeproof.publish.layout import Blob, Index, Stored, Version


class Conflict(PublishError):
    """The place has changed since its head was read, or may have. Read it and try again."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause  # The seconds that the target has asked us to wait.

    @classmethod
    def at(cls, location: str) -> "Conflict":
        return cls(f"Other publishers keep changing {location}. Run again.")


@dataclass(frozen=True)
class Head:
    index: Index | None = None
    reference: str | None = None
    """The release's id, or the Hub's commit."""
    etag: str | None = None

    @property
    def version(self) -> Version | None:
        if self.index and self.reference:
            release = self.index.release
            published = self.index.published
            return Version(reference=self.reference, release=release, published=published)
        return None


@dataclass(frozen=True)
class Change:
    index: Index
    blobs: Mapping[str, Blob]
    """Every file of the new release."""
    write: Collection[str]
    """Those that the place lacks."""
    delete: Collection[str]
    edited: Collection[str]
    """Those to write or delete that have been changed by hand."""
    message: str
    artifacts: list[Artifact]


class Store(Protocol):
    location: str
    access_scope: str
    """What `check_access` looks at."""
    depth: int
    """How many earlier releases can be rolled back to."""

    def session(self) -> AbstractContextManager[None]:
        """Surrounds the other calls, and turns the client's errors into `PublishError`."""

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps other publishers out, where `commit` cannot detect them."""

    def check_access(self) -> None:
        """Fail if a release could not be written. Changes nothing."""

    def places(self) -> list[str]:
        """The locations, at this one or up to two levels below it, that hold a release."""

    def head(self) -> Head:
        """What the place holds now."""

    def digests(self, head: Head, names: Collection[str]) -> dict[str, str]:
        """The SHA-256 of those of these files that are at the place, whoever wrote them."""

    def read(self, stored: Stored) -> bytes:
        """A small file's content, as it was published if that is kept. Nothing if it is gone."""

    def commit(self, head: Head, change: Change) -> list[str]:
        """Replace `head` in one step, after reading back what was written, or raise `Conflict`.

        Returns where the hand edits that it replaced are kept.
        """

    def release_location(self, index: Index) -> str:
        """Where readers find the release's files."""


def changed(name: object) -> PublishError:
    return PublishError(
        f"{name} is missing, or has changed since it was checked. Nothing was published. "
        "Convert again, or restore the file."
    )
