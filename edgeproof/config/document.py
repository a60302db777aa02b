"""Read a YAML file into settings, with errors that give the line."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import DuplicateKeyError

from edgeproof.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 50_000
SPELLINGS = {
    "name": "use up to 64 ASCII letters, digits and ._-, starting with a letter or a digit.",
    "license": "give the Hub's id of a licence, such as apache-2.0, mit or other.",
    "device": "give auto, cpu, mps, cuda or cuda:N.",
    "exchange": "give a place such as s3://bucket/prefix.",
}

T = TypeVar("T", bound=BaseModel)


def read(path: Path, kind: type[T], **defaults: Any) -> T:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB. Split it.")
    try:
        _check_extent(path, data)
        documents = [each for each in YAML().load_all(data) if each is not None]
    except DuplicateKeyError as error:
        problem = error.problem.partition(" with value")[0]
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1}: {problem}. Keep one."
        ) from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        pasted = " It has a no-break space: retype that." if "\xa0".encode() in data else ""
        raise InputError(f"{where}: not valid YAML: {problem}.{pasted}") from None
    if len(documents) > 1:
        raise InputError(f"{path} holds several documents. Remove the --- between them.")
    document = next(iter(documents), None)
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold `key: value` lines, but is empty or something else.")
    document.update({key: value for key, value in defaults.items() if document.get(key) is None})
    return validate(kind, document, path)


def validate(kind: type[T], value: Any, path: Path | None = None) -> T:
    try:
        return kind.model_validate(value, context={"folder": path and path.absolute().parent})
    except ValidationError as error:
        first = error.errors()[0]
    keys = [*first["loc"], *([first["ctx"]["key"]] if first["type"] == "unknown_key" else [])]
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    where = f"{path}, line {_line(value, keys)}" if path else ""
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "string_pattern_mismatch":
        message = SPELLINGS.get(str(keys[-1]), message)
    raise InputError(": ".join(filter(None, (where, name, message))))


def _line(node: Any, keys: list[Any]) -> int:
    line = 0
    for key in keys:
        places = getattr(getattr(node, "lc", None), "data", None) or {}
        if key in places:
            line = places[key][0]
            node = node[key]
    return line + 1


def _check_extent(path: Path, data: bytes) -> None:
    """Count nesting, and values with aliases expanded, before anything is built."""
    count = 0
    sizes = dict[str, int]()
    opened: list[tuple[str, int]] = []
    for event in YAML(typ="safe", pure=True).parse(data):
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor never ends.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        where = f"{path}, line {event.start_mark.line + 1}"
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise InputError(f"{where}: the tag {event.tag} has no meaning here. Remove it.")
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if count > MAX_VALUES:
            raise InputError(f"{where}: over the limit of {MAX_VALUES} values, aliases expanded.")
