"""A file of the user's rows, and which of its columns hold the prompt and the answer."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

NO_ANSWER = "none"
"""As the answer's column, it says that the rows have none, whatever other columns they have."""


def column_name(written: object) -> str:
    """The name that `Expected Output`, `expected-output` and `expected_output` share."""
    return re.sub(r"[\s-]+", "_", str(written).strip().lower())


def _named(value: Any) -> str:
    if not isinstance(value, str | int) or not column_name(value):
        raise ValueError("give the name of one column.")
    return column_name(value)


ColumnName = Annotated[str, BeforeValidator(_named)]


@dataclass(frozen=True)
class Columns:
    """What is not named is found under its usual names."""

    prompt: tuple[str, ...] = ()
    """Their texts are joined in this order."""
    answer: str | None = None
    also: tuple[str, ...] = ()
    """Further usual names, which a reader adds for its kind of model."""


@dataclass(frozen=True)
class RowFile:
    path: Path
    columns: Columns = Columns()
    may_lack_columns: bool = False
    """Whether the usual names serve where it lacks those that were named for another file."""
