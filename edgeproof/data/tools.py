"""A file of the tools that a model may call."""

import json
from pathlib import Path
from typing import Any

from edgeproof.data.messages import Tool
from edgeproof.errors import InputError

MAX_BYTES = 2**20


def read_tools(path: Path) -> list[Tool]:
    """A JSON list of tools, one tool, or a request with `tools`. Each is returned as OpenAI's."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB. Give only the tools.")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if isinstance(value, dict):
        value = value.get("tools", [value])
    if not isinstance(value, list) or not value:
        raise InputError(f"{path} must hold a list of tools, each with a function's JSON schema.")
    return [_tool(each, f"{path}, tool {number}") for number, each in enumerate(value, 1)]


def _tool(value: Any, place: str) -> Tool:
    match value:
        case {"function": {"name": str()}}:
            return {"type": "function", **value}
        case {"name": str()}:
            function = {key: item for key, item in value.items() if key != "type"}
            return {"type": "function", "function": function}
    raise InputError(f"{place} has no function's name. Give its name, description and parameters.")
