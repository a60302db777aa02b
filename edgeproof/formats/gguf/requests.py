"""The chats that servers are given: one of every shape, and some of the user's own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools, user
from edgeproof.checks import probes
from edgeproof.checks.example import TEXT, takes_tools
from edgeproof.data.rows import Row
from edgeproof.errors import InputError
from edgeproof.formats.gguf.serving import chats_for

NEW_TOKENS = 48
ROW_TOKENS = 128
ANSWERED_ROWS = 16
RENDERED_ROWS = 256
"""The task gate scores every row. These show what a server does to prompts and answers."""


@dataclass(frozen=True)
class Request:
    label: str
    """What a failure calls it, with none of the user's text."""
    messages: list[Message]
    tools: Tools = None
    new_tokens: int = 0
    """How long an answer may be. With none, only its prompt is checked."""

    @property
    def uses_tools(self) -> bool:
        turns = (each["role"] == "tool" or each.get("tool_calls") for each in self.messages)
        return bool(self.tools) or any(turns)


UNUSUAL_SPACES = Request("unusual spaces", [user(" Name\u00a0a \U0001f469\u200d\U0001f4bb.\n")])
"""Its text must arrive whole. The check of the tokenizer states where such text has other ids."""


def requests_for(source: Tokenizer, rows: Sequence[Row], context: int) -> list[Request]:
    """The chats to give a server: each that the source's template takes."""
    if not source.template:
        return [Request("plain text", [user(TEXT)], None, NEW_TOKENS)]
    question, _ = probes.SHORT_EXCHANGES[0]
    requests = [Request("a short question", [user(question)], None, NEW_TOKENS)]
    requests.append(UNUSUAL_SPACES)
    offers_tools = takes_tools(source)
    for kind, chat in chats_for(source).items():
        if chat.answer and (offers_tools or not chat.tools):
            answered = kind == "tools with no system message"
            requests.append(Request(kind, chat.messages, chat.tools, NEW_TOKENS if answered else 0))
    rendered = _spread(rows, RENDERED_ROWS)
    answered_rows = {row.index for row in _spread(rendered, ANSWERED_ROWS)}
    for row in rendered:
        messages = [_as_text(each) for each in row.prompt]
        tools = row.tools if offers_tools else None
        new_tokens = ROW_TOKENS if row.index in answered_rows else 0
        label = f"{row.place.unit} {row.place.number} of the task"
        requests.append(Request(label, messages, tools, new_tokens))
    fitted = (_fitted(each, source, context) for each in requests)
    return [each for each in fitted if each]


def by_label(requests: list[Request]) -> dict[str, Request]:
    return {each.label: each for each in requests}


def _spread(rows: Sequence[Row], most: int) -> list[Row]:
    count = min(most, len(rows))
    return [rows[index * len(rows) // count] for index in range(count)]


def _as_text(message: Message) -> Message:
    content = message["content"] or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return message | {"content": content}


def _fitted(request: Request, source: Tokenizer, context: int) -> Request | None:
    with suppress(InputError):  # Many templates refuse a system message.
        room = context - len(source.chat(request.messages, True, request.tools)) - 2
        new_tokens = max(0, min(request.new_tokens, room))
        return Request(request.label, request.messages, request.tools, new_tokens)
    return None
