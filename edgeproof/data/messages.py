"""Messages, calls and tools as training tools spell them, in the form that chat templates take."""

import json
import re
from typing import Any

Message = dict[str, Any]
"""`role`, `content` and any other fields, all of which a template may read."""
Tool = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "function_call": "assistant",  # ShareGPT's turn for a call.
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "ipython",  # Llama 3's name for a tool.
}
BODIES = {"content", "value", "tool_calls", "function_call"}
CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


class ShapeError(ValueError):
    """What is wrong with a row. Its reader adds where."""


def is_message(value: Any) -> bool:
    """Whether it has a role that chats have. `{"from": "USD", "value": 5}` is data."""
    fields = _fields(value)
    return _role(fields) in ROLES and bool(BODIES & fields.keys())


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def chat_in(value: Any, name: str) -> list[Message]:
    """The messages of a column that may hold text instead. Empty if it does."""
    if isinstance(value, str) and CHAT_IN_A_CELL.fullmatch(value):
        try:
            value = json.loads(value)
        except ValueError:
            if re.search(r"'(role|from)': '(user|human|assistant|gpt)'", value):
                raise ShapeError(f"{name} holds a chat as Python prints it, not JSON") from None
    if is_chat(value) or is_message(value):
        return read_messages(value, name)
    return []


def read_messages(value: Any, name: str) -> list[Message]:
    messages = [read_message(each) for each in read_list(value, name)]
    if not messages:
        raise ShapeError(f"{name} is empty")
    return messages


def read_message(value: Any) -> Message:
    fields = _fields(value)
    role = _role(fields)
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if not role or (content is None and not calls):
        raise ShapeError("each message needs a role, and a content or tool_calls")
    if role == "function_call":
        calls = calls or content
        content = None
    role = ROLES.get(role, role)
    message = {"role": role, "content": _content(content, role)}
    message |= {key: item for key, item in fields.items() if key not in {"role", "from", *BODIES}}
    if calls:
        message["tool_calls"] = [_call(each) for each in read_list(calls, "a tool call")]
    return message


def read_offered_tools(value: Any) -> list[Tool] | None:
    tools = read_list(_unpadded(value) or [], "tools")
    if not all(isinstance(each, dict) for each in tools):
        raise ShapeError("tools must be a list of objects, each with a tool's JSON schema")
    return tools or None


def read_list(value: Any, name: str) -> list[Any]:
    """The value as a list, with any JSON text parsed. One value stands for a list of one."""
    value = _parsed(value, name)
    items = value if isinstance(value, list) else [value]
    return [_parsed(item, name) for item in items]


def as_text(value: Any) -> str:
    """A string as it is, null as nothing, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def text_of(message: Message) -> str:
    content = message["content"] or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content)


def _fields(value: Any) -> dict[str, Any]:
    """A message's fields that are not null, by their names in lower case."""
    if not isinstance(value, dict):
        return {}
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def _role(fields: dict[str, Any]) -> str:
    role = fields.get("role", fields.get("from"))
    return role.strip().lower() if isinstance(role, str) else ""


def _parsed(value: Any, name: str) -> Any:
    """The value, parsed as JSON if it is a string.

    CSV, and data sets that need one schema, keep nested values as JSON in a string.
    """
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ShapeError(f"{name} is a string that is not JSON ({error})") from None


def _unpadded(value: Any) -> Any:
    """The value without its null fields, but for a schema's `default`.

    Parquet gives each object every field that any other has, and an export from it keeps them.
    """
    if isinstance(value, list):
        return [_unpadded(item) for item in value]
    if isinstance(value, dict):
        is_schema = any(value.get(key) for key in ("type", "anyOf"))
        return {
            key: _unpadded(item)
            for key, item in value.items()
            if item is not None or (key == "default" and is_schema)
        }
    return value


def _content(value: Any, role: str) -> str | list[dict[str, str]] | None:
    if value is None:
        return None
    if not isinstance(value, list):
        return as_text(value)
    if role == "tool" and not all(map(_is_part, value)):  # A tool's result may be any JSON.
        return as_text(value)
    return [_part(each) for each in value]


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and "text" in value


def _part(value: Any) -> dict[str, str]:
    match value:
        case str(text) | {"text": str(text)}:
            return {"type": "text", "text": text}
    kind = value.get("type") if isinstance(value, dict) else type(value).__name__
    raise ShapeError(f"a message has a part of type {kind}, and only text is converted")


def _call(given: Any) -> dict[str, Any]:
    """A tool call as templates take it, with its arguments as a dict.

    OpenAI's files keep the arguments in a string, which a template would quote once more.
    """
    value = _unpadded(given)
    match value:
        case {"function": {"name": str()} as function}:
            call = value
        case {"name": str()}:
            function = {key: item for key, item in value.items() if key not in ("id", "type")}
            call = {"id": value["id"]} if "id" in value else {}
        case _:
            raise ShapeError("each tool call needs a function's name")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    return {**call, "type": "function", "function": {**function, "arguments": arguments}}
