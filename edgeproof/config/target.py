"""Where a pipeline publishes."""

import os
import re
from pathlib import Path
from string import Formatter
from typing import Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from edgeproof.config.settings import Settings, folder_of
from edgeproof.text.locations import typed, typed_path

MISTYPED_URL = re.compile(r"(s3|hf)(:|//)|[a-z][a-z0-9]+:/", re.IGNORECASE)


class Target(Settings):
    to: str = Field(min_length=1)
    """A folder, s3://bucket/prefix or hf://owner/repo. It may hold {model} and {recipe}."""
    private: bool = True
    """Whether a Hub repo that has to be created is private."""
    max_regression: float | None = Field(default=None, ge=0)
    """Refuse a release whose KL from its source is above the published one's by this fraction."""
    max_task_regression: float | None = Field(default=None, ge=0, le=1)
    """Refuse a release whose task score is this much under the live one's, on the same rows."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"to": str(value)} if isinstance(value, str | Path) else value

    @field_validator("to")
    @classmethod
    def _locate(cls, to: str, info: ValidationInfo) -> str:
        to = typed(to)
        scheme, separator, rest = to.partition("://")
        if separator and scheme.lower() not in ("s3", "hf"):
            raise ValueError(f"{scheme}:// is not a target. Use a folder, s3:// or hf://.")
        if not separator and MISTYPED_URL.match(to):
            raise ValueError(f"{to} lacks its ://. Use s3:// or hf://, or ./{to} for a folder.")
        to = f"{scheme.lower()}://{rest}" if separator else _folder(to, folder_of(info))
        fields_in(to)
        return to


def fields_in(to: str) -> set[str]:
    advice = "Write {{ and }} for braces in a name."
    try:
        slots = [slot[1:] for slot in Formatter().parse(to) if slot[1] is not None]
    except ValueError:
        raise ValueError(f"a brace has no partner. {advice}") from None
    for field, spec, conversion in slots:
        if field not in ("model", "recipe") or spec or conversion:
            raise ValueError(
                f"only {{model}} and {{recipe}} can be filled in, not {{{field}}}. {advice}"
            )
    return {str(field) for field, _, _ in slots}


def _folder(to: str, start: Path) -> str:
    """An absolute path, in which the braces of folders that exist stand for themselves."""
    walked = Path()
    parts = []
    for part in (start / typed_path(to)).parts:
        walked /= part
        has_field = "{model}" in part or "{recipe}" in part
        literal = start.is_relative_to(walked) or (os.path.isdir(walked) and not has_field)
        parts.append(re.sub(r"[{}]", r"\g<0>\g<0>", part) if literal else part)
    return str(Path(*parts))
