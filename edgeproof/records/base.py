"""The base class of data that crosses a process, a task or a file."""

import hashlib
import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), use_attribute_docstrings=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))

    def write(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


def fingerprint(*parts: object) -> str:
    """A short digest of any records and JSON values."""
    values = json.loads(json.dumps(to_jsonable_python(parts)), parse_float=_number)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def _number(text: str) -> float:
    """10.0 is 10: a default is not validated, so it may be either."""
    number = float(text)
    return int(number) if number.is_integer() else number


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
