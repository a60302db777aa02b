"""The base class and field types of whatever users write."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from edgeproof.records.base import Record


def suggestion(word: str, known: list[str]) -> str:
    near = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(known)}."


def folder_of(info: ValidationInfo) -> Path:
    """What relative paths are relative to: the file being read, or else the working directory."""
    return Path((info.context or {}).get("folder") or Path.cwd())


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


OneOrMany = BeforeValidator(_as_list)
AnyCase = BeforeValidator(_lower)
LocalPath = Annotated[Path, AfterValidator(lambda path, info: folder_of(info) / path.expanduser())]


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
