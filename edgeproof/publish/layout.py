"""The records that a target stores, and the pieces that a release is put together from."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from edgeproof.errors import PublishError
from edgeproof.records.base import Record
from edgeproof.records.manifest import ORIGINALS, File

FORMAT_VERSION = 1
INDEX = "release.json"
TEXT = ("", ".json", ".jinja", ".md", ".model", ".txt")


def stays_inside(name: str) -> str:
    if "\\" in name or not name.isprintable() or {"", ".", "..", ".git"} & set(name.split("/")):
        raise ValueError(f"{name!r} is not a plain path inside the folder")
    return name


FileName = Annotated[str, AfterValidator(stays_inside)]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")]


class Release(Record):
    id: Word
    """A digest of the files' names and contents."""
    recipes: dict[str, Word]
    """The recipe in each slot."""
    files: dict[FileName, File]

    def stored_as(self, slot: str, name: str) -> str:
        """Where the artifact in a slot has its own version of a file."""
        original = f"{ORIGINALS}/{self.recipes[slot]}/{name}"
        return original if original in self.files else name

    @property
    def editable(self) -> dict[str, File]:
        """All but the weights. A copy of each is kept, so that a hand edit cannot lose it."""
        return {name: file for name, file in self.files.items() if Path(name).suffix in TEXT}


class Version(Record):
    """A release, and what its target needs to find it after it has been replaced."""

    reference: Word
    release: Release
    published: datetime | None = None


class Withdrawn(Record):
    """An artifact that a rollback took away. A rerun must not bring it back."""

    slot: str
    source: str
    """A digest of the files that it was made from. A rerun's own bytes may differ."""
    version: Version


class Index(Record):
    """What a place holds now. Replacing it is what publishes a release."""

    format_version: int = FORMAT_VERSION
    release: Release
    published: datetime | None = None
    borrowed: tuple[str, ...] = ()
    """Files of the release that were the owner's first. They are never changed or deleted."""
    history: dict[str, tuple[Version, ...]] = {}  # noqa: RUF012
    """For each slot, the releases to roll back to, newest first."""
    withdrawn: tuple[Withdrawn, ...] = ()

    @classmethod
    def parse(cls, content: bytes, location: str) -> Self:
        try:
            data = json.loads(content)
            if data["format_version"] > FORMAT_VERSION:
                raise PublishError(
                    f"{location} has format version {data['format_version']}. Upgrade edgeproof."
                )
            return cls.model_validate(data)
        except (ValueError, KeyError, TypeError):
            raise PublishError(
                f"{location} is damaged, or edgeproof did not write it. "
                "Move it away, or choose another target."
            ) from None

    @property
    def owned(self) -> set[str]:
        return set(self.release.files) - set(self.borrowed)

    def encode(self) -> bytes:
        # On S3 each prefix has a copy, whose bytes must stay the same as fields are added.
        unset = {name for name in ("published", "withdrawn") if not getattr(self, name)}
        return self.model_dump_json(indent=1, exclude=unset).encode() + b"\n"


@dataclass(frozen=True)
class Stored:
    """A file of a release that the target already has."""

    version: Version
    name: str


@dataclass(frozen=True)
class Blob:
    """What a file must hold, and where to get it."""

    file: File
    origin: Path | bytes | Stored

    @classmethod
    def of(cls, content: bytes) -> "Blob":
        return cls(File(sha256=hashlib.sha256(content).hexdigest(), size=len(content)), content)
