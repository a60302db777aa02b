"""Tools as they reach an Ollama template, and how to spell them again as training did.

Ollama reads a tool into Go's structs and maps. That loses the order of its keys, and keywords such
as `default`. A model that was tuned on one spelling makes more mistakes with another.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from edgeproof.checkpoint.tokenizer import Message

Tool = dict[str, Any]
PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")
"""In the order of Go's struct."""
NESTED_KEYS = ("anyOf", "items", "properties")
HOLE = re.compile(r'"Zh(\d+)hZ"')


@dataclass(frozen=True)
class Hole:
    """What a request fills in: the tool's description, or a parameter's field."""

    parameter: str | None
    field: str


@dataclass(frozen=True)
class Spelling:
    """A tool's JSON as in training, without its descriptions and choices."""

    name: str
    signature: str
    """What the template makes of a request's tool, to see that it is this one."""
    parts: list[str | Hole]
    parameters: list[str]


def spellings(tools: list[Tool], function_only: bool) -> list[Spelling]:
    """The spelling of each tool that the template's usual order would spell otherwise."""
    found: dict[str, Spelling] = {}
    for tool in tools:
        function = tool.get("function", {})
        if not _is_function(function):
            continue
        usual = {"type": "function", "function": _usual(function)}
        if _compact(usual) != _compact(tool):
            spelling = _spelling(function if function_only else tool)
            found.setdefault(spelling.signature, spelling)
    return list(found.values())


def as_ollama_passes(messages: list[Message], tools: list[Tool] | None) -> list[Message]:
    """The chat after what no template can undo.

    Ollama joins the messages of one role that follow each other. It forgets the order of a call's
    arguments, which the template takes from the tool, and whether a number had a decimal point.
    """
    orders = {
        tool["function"]["name"]: list(_properties(tool["function"]))
        for tool in tools or ()
        if _is_function(tool.get("function"))
    }
    passed: list[Message] = []
    for message in messages:
        if passed and passed[-1]["role"] == message["role"] != "tool":
            passed[-1]["content"] += "\n\n" + message["content"]
            continue
        passed.append(dict(message))
        if message.get("tool_calls"):
            passed[-1]["tool_calls"] = [_reordered(call, orders) for call in message["tool_calls"]]
    return passed


def _reordered(call: dict[str, Any], orders: dict[str, list[str]]) -> dict[str, Any]:
    function = call["function"]
    arguments = _sorted(function["arguments"])
    named = {
        name: arguments[name] for name in orders.get(function["name"], ()) if name in arguments
    }
    return call | {"function": function | {"arguments": named | arguments}}


def _is_function(function: Any) -> bool:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties") or {} if isinstance(parameters, dict) else None
    return isinstance(properties, dict) and all(isinstance(p, dict) for p in properties.values())


def _properties(function: Tool) -> dict[str, dict[str, Any]]:
    return (function.get("parameters") or {}).get("properties") or {}


def _required(function: Tool) -> list[str]:
    return (function.get("parameters") or {}).get("required") or []


def _usual(function: Tool) -> Tool:
    """The function as template.jinja spells any: required parameters first, the others sorted."""
    properties = _properties(function)
    required = _required(function)
    names = [name for name in required if name in properties] + sorted(properties)
    parameters = {
        "type": (function.get("parameters") or {}).get("type", ""),
        "properties": {name: _as_struct(properties[name]) for name in names},
    }
    if required:
        parameters["required"] = required
    description = function.get("description", "")
    return {"name": function["name"], "description": description, "parameters": parameters}


def _as_struct(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {key: schema[key] for key in PROPERTY_KEYS if schema.get(key) not in (None, "", [])}
    if "anyOf" in kept:
        kept["anyOf"] = [_as_struct(each) for each in kept["anyOf"]]
    if "items" in kept:
        kept["items"] = _sorted(kept["items"])
    if "properties" in kept:
        kept["properties"] = {name: _as_struct(each) for name, each in kept["properties"].items()}
    return kept


def _sorted(value: Any) -> Any:
    """The value as Go holds any JSON: in sorted maps, and with every number a float."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_sorted(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _as_go_writes(value: Any) -> str:
    return re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", _compact(value))


def _signature(function: Tool) -> str:
    parts = [function["name"], _as_go_writes(_required(function) or None)]
    for name, schema in sorted(_properties(function).items()):
        struct = _as_struct(schema)
        parts += [name, _as_go_writes(struct.get("type"))]
        parts += [_compact(key in struct) for key in ("description", "enum")]
        parts += [_as_go_writes(struct.get(key)) for key in NESTED_KEYS]
    return " ".join(parts)


def _spelling(tool: Tool) -> Spelling:
    skeleton = json.loads(_compact(tool))
    function = skeleton.get("function", skeleton)
    signature = _signature(function)
    holes: list[Hole] = []
    owners = [(None, function), *_properties(function).items()]
    for parameter, owner in owners:
        for key in ("description", "enum"):
            if owner.get(key):
                owner[key] = f"Zh{len(holes)}hZ"
                holes.append(Hole(parameter, key.title()))
    pieces = HOLE.split(_compact(skeleton))
    parts = [holes[int(piece)] if at % 2 else piece for at, piece in enumerate(pieces)]
    return Spelling(function["name"], signature, parts, list(_properties(function)))
