"""An entry is a folder, `stages/STAGE/KEY`, with a seal beside it."""

from pathlib import Path

from pydantic import ValidationError

from edgeproof.records.base import Record

FORMAT_VERSION = 1


class Usage(Record):
    seconds: float = 0
    peak_mb: float = 0


class Seal(Record):
    """Written beside an entry once it is complete. An entry without one does not exist."""

    format_version: int = FORMAT_VERSION
    files: dict[str, str]
    usage: Usage
    made_from: dict[str, str] = {}  # noqa: RUF012
    """By stage, a digest of each entry that was read to make this one."""


class Entry(Record):
    """A reference to one stage's finished folder."""

    stage: str
    key: str
    folder: Path
    usage: Usage
    cached: bool


def seal_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.json")


def partial_of(folder: Path) -> Path:
    """Where the entry is built."""
    return folder.with_name(f"{folder.name}.partial")


def read_seal(folder: Path) -> Seal | None:
    try:
        return Seal.read(seal_of(folder))
    except (OSError, ValidationError, UnicodeDecodeError):
        return None
