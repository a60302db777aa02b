"""The base class and field types of whatever users write."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, ConfigDict, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError
from ruamel.yaml.scalarbool import ScalarBoolean

from edgeproof.records.base import Record
from edgeproof.text.locations import typed_path


def suggestion(word: str, known: list[str]) -> str:
    near = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(known)}."


def folder_of(info: ValidationInfo) -> Path:
    """What relative paths are relative to: the file being read, or else the working directory."""
    return Path((info.context or {}).get("folder") or Path.cwd())


def _located(value: Any, info: ValidationInfo) -> Any:
    return str(folder_of(info) / typed_path(value)) if isinstance(value, str | Path) else value


def _is_number(annotation: Any) -> bool:
    plain = annotation in (int, float) or type(annotation) is int
    return plain or any(map(_is_number, get_args(annotation)))


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


OneOrMany = BeforeValidator(_as_list)
AnyCase = BeforeValidator(_lower)
LocalPath = Annotated[Path, BeforeValidator(_located)]


class Settings(Record):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value:
            if key not in cls.model_fields:
                advice = suggestion(str(key), list(cls.model_fields))
                context = {"key": key, "advice": advice}
                raise PydanticCustomError("unknown_key", "unknown key. {advice}", context)
        # A key with nothing after it, as is left when its lines are commented out, is not set.
        return {key: item for key, item in value.items() if item is not None}

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool | ScalarBoolean) and _is_number(annotation):
            raise ValueError(f"this takes a number, not {str(bool(value)).lower()}.")
        return value
