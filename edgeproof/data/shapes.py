"""The rows that training tools take, as the messages and tools that chat templates take."""

import json
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]

SHAPES = "text, messages, conversations, instruction or prompt"
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "input", "context")
ANSWERS = ("expected", "completion", "output", "response", "answer")
COLUMNS = frozenset(("text", "system", "history", "tools", "functions", *CHATS, *PROMPTS, *ANSWERS))
MESSAGE_FIELDS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
}


class ShapeError(ValueError):
    """What is wrong with a row. Its reader adds where."""


def is_message(value: Any) -> bool:
    fields = _fields(value) if isinstance(value, dict) else {}
    return any(pair <= fields.keys() for pair in MESSAGE_FIELDS)


def interpret(record: Any) -> tuple[str | None, list[Message], list[Tool] | None]:
    """A row has text, messages, or both where a data set keeps its prompts rendered as well."""
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "text": record}
    row = _fields(record)
    chat = next((name for name in CHATS if name in row), None)
    messages = _messages(row[chat], chat) if chat else _asked(row)
    text = None if chat else row.get("text")
    if not messages:
        if text is None:
            found = ", ".join(map(str, record))[:200]
            raise ShapeError(f"a row needs {SHAPES} with a value, and this has {found!r}")
        if not isinstance(text, str) or not text.strip():
            raise ShapeError("text is empty" if isinstance(text, str) else "text must be a string")
    if answer := _answer(row, ANSWERS[:2] if chat else ANSWERS):
        if not messages:  # Text with a right answer is a prompt.
            messages, text = [{"role": "user", "content": text}], None
        elif messages[-1]["role"] == "assistant":
            messages.pop()
    messages += answer
    if messages and not any(each["content"] or each.get("tool_calls") for each in messages):
        raise ShapeError("every message is empty")
    if messages and row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": row["system"]}))
    tools = _tools(row.get("tools") or row.get("functions")) if messages else None
    return text if isinstance(text, str) and text.strip() else None, messages, tools


def _fields(value: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def _parsed(value: Any, name: str) -> Any:
    """CSV, and data sets that need one schema, keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ShapeError(f"{name} is a string that is not JSON ({error})") from None


def _listed(value: Any, name: str) -> list[Any]:
    value = _parsed(value, name)
    return [_parsed(each, name) for each in (value if isinstance(value, list) else [value])]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith('[{"role"') and '"content"' in value
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _asked(row: dict[str, Any]) -> list[Message]:
    for name in PROMPTS:
        if _is_chat(row.get(name)):
            return _messages(row[name], name)
    # Alpaca's input and Dolly's context follow the instruction, unless a prompt holds them all.
    names = ["prompt"] if "prompt" in row else [name for name in PROMPTS if name in row]
    parts = [text for name in names if (text := _as_text(row[name])).strip()]
    if not parts:
        if names and "text" not in row:
            raise ShapeError(f"{names[0]} is empty")
        return []
    turns = []
    for pair in _listed(row.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ShapeError("history must be a list of [question, answer] pairs")
        turns += [("user", pair[0]), ("assistant", pair[1])]
    turns.append(("user", "\n\n".join(parts)))
    return [_message({"role": role, "content": content}) for role, content in turns]


def _answer(row: dict[str, Any], names: tuple[str, ...]) -> list[Message]:
    for name in names:
        value = row.get(name, "")
        if _is_chat(value) or is_message(value):
            return _messages(value, name)
        if (text := _as_text(value)).strip():
            return [{"role": "assistant", "content": text}]
    return []


def _messages(value: Any, name: str) -> list[Message]:
    if messages := [_message(each) for each in _listed(value, name)]:
        return messages
    raise ShapeError(f"{name} is empty")


def _message(value: Any) -> Message:
    fields = _fields(value) if isinstance(value, dict) else {}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if not isinstance(role, str) or not role.strip() or (content is None and not calls):
        raise ShapeError("each message needs a role, and a content or tool_calls")
    role = role.strip().lower()
    if role == "function_call":  # ShareGPT's turn for a call.
        role, content, calls = "assistant", None, calls or content
    if calls:
        fields["tool_calls"] = [_call(each) for each in _listed(calls, "a tool call")]
    if isinstance(content, list) and role not in ("tool", "function", "observation"):
        content = [_part(each) for each in content]
    elif content is not None and not (isinstance(content, list) and all(map(_is_part, content))):
        content = _as_text(content)  # A tool's result may be any JSON.
    return {"role": ROLES.get(role, role), "content": content, **fields}


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and "text" in value


def _part(value: Any) -> dict[str, str]:
    match value:
        case str(text) | {"text": str(text)}:
            return {"type": "text", "text": text}
    kind = value.get("type") if isinstance(value, dict) else type(value).__name__
    raise ShapeError(f"a message has a part of type {kind}, and only text is converted")


def _call(value: Any) -> dict[str, Any]:
    """OpenAI's files keep the arguments in a string, which a template would quote once more."""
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


def _tools(value: Any) -> list[Tool] | None:
    tools = _listed(value or [], "tools")
    if not all(isinstance(each, dict) for each in tools):
        raise ShapeError("tools must be a list of objects, each with a tool's JSON schema")
    return tools or None
