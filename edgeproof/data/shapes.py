"""What a row's columns mean: a text, or a prompt with any right answer."""

from dataclasses import dataclass
from typing import Any

from edgeproof.config.rows import NO_ANSWER, Columns, RowFile, column_name
from edgeproof.data.columns import (
    ANSWERS,
    CHATS,
    IDENTIFIER,
    INPUTS,
    LABELS,
    OVERRIDING_ANSWERS,
    QUESTIONS,
    SETTINGS,
    TEXTS,
    no_prompt,
    prompt_columns,
)
from edgeproof.data.messages import (
    Message,
    ShapeError,
    Tool,
    as_text,
    chat_in,
    read_list,
    read_message,
    read_messages,
    read_offered_tools,
    text_of,
)

TELLING = 20
"""In characters. A shorter text may recur, or be part of another, by chance."""
Cells = dict[str, Any]
"""A row's values, by the names that `column_name` gives."""


@dataclass(frozen=True, slots=True)
class Shape:
    text: str | None
    """What to tokenize as it stands, in place of the messages."""
    messages: list[Message]
    """The prompt and the answer. Empty for a row of text alone."""
    tools: list[Tool] | None
    unread: tuple[str, ...]
    """Its columns that play no part, but for those that number the rows."""
    answer_is_object: bool
    """Whether the answer was a JSON object or list, and not a string."""


def cells_of(entry: Any) -> Cells:
    """An entry's values by column. A bare list is a chat, and a bare string a text."""
    if isinstance(entry, dict):
        return {column_name(name): value for name, value in entry.items()}
    return {"messages" if isinstance(entry, list) else "text": entry}


def interpret(cells: Cells, file: RowFile) -> Shape | None:
    """The row's shape, or None if it is blank."""
    named = _named_columns(cells, file)
    filled = {
        name: value
        for name, value in cells.items()
        if name != named.answer and value is not None and str(value).strip()
    }
    chat = _chat(filled, named)
    column = _answer_column(cells, named, chat)
    answer = _answer(cells[column], column) if column else []
    if chat:
        text = None
        messages = chat[:-1] if answer and chat[-1]["role"] == "assistant" else chat
    else:
        text, messages = _asked(filled, named, answer)
    if not messages and not text:
        if answer:
            raise ShapeError("the row has an answer and no prompt")
        return None

    messages = _with_system(messages + answer, filled)
    if messages and not any(each["content"] or each.get("tool_calls") for each in messages):
        raise ShapeError("every message is empty")
    tools = filled.get("tools") or filled.get("functions")
    read = {*(named.prompt or prompt_columns(named)), *INPUTS, *SETTINGS, column}
    return Shape(
        text=text,
        messages=messages,
        tools=read_offered_tools(tools) if messages else None,
        unread=tuple(name for name in cells if name not in read and not IDENTIFIER.fullmatch(name)),
        answer_is_object=column is not None and isinstance(cells[column], dict | list),
    )


def _named_columns(cells: Cells, file: RowFile) -> Columns:
    """Those of the user's names that apply to this row."""
    prompt = file.columns.prompt
    answer = file.columns.answer
    has_prompt = cells.keys() >= set(prompt)
    if file.may_lack_columns:
        prompt = prompt if has_prompt else ()
        answer = answer if answer in (*cells, NO_ANSWER) else None
    elif not has_prompt:
        raise ShapeError(no_prompt(cells, file.columns))
    named = Columns(prompt, answer)
    if prompt_columns(named).isdisjoint(cells):
        raise ShapeError(no_prompt(cells, file.columns))
    return named


def _chat(filled: Cells, named: Columns) -> list[Message]:
    """The row's own messages, with any input beside them. Empty if its prompt is text."""
    for name in named.prompt or (*CHATS, *QUESTIONS, *INPUTS):
        if name not in filled:
            continue
        read = read_messages if name in CHATS else chat_in
        chat = read(filled[name], name)
        if chat:
            beside = [each for each in (*named.prompt, *INPUTS) if each != name]
            return _with_inputs(chat, _texts(filled, beside))
    return []


def _with_inputs(chat: list[Message], inputs: list[str]) -> list[Message]:
    """The chat, whose last question is followed by each input that it does not hold already."""
    said = "\n".join(text_of(each) for each in chat)
    missing = [text for text in inputs if text.strip() not in said]
    if not missing:
        return chat
    questions = [each for each in chat if each["role"] == "user"]
    if not questions:
        return [*chat, _turn("user", "\n\n".join(missing))]
    questions[-1]["content"] = "\n\n".join([text_of(questions[-1]), *missing])
    return chat


def _asked(
    filled: Cells, named: Columns, answer: list[Message]
) -> tuple[str | None, list[Message]]:
    """The row's text to use as it stands, if any, and the messages of its prompt."""
    questions = _texts(filled, named.prompt or QUESTIONS)
    inputs = _texts(filled, [name for name in INPUTS if name not in named.prompt])
    text = None if named.prompt else _text(filled)
    parts = questions + inputs
    if len(parts) > 1 and _holds(parts[0], parts[1:]):  # A prompt that was made from the others.
        parts = parts[:1]
    if text and not _is_rendering(text, parts, answer):
        if not parts and not answer:
            return text, []
        parts.insert(len(questions), text)
        text = None if answer else text
    if not parts:
        return None, []
    return text, [*_history(filled), _turn("user", "\n\n".join(parts))]


def _texts(filled: Cells, names: list[str] | tuple[str, ...]) -> list[str]:
    return [as_text(filled[name]) for name in dict.fromkeys(names) if name in filled]


def _text(filled: Cells) -> str | None:
    for name in TEXTS:
        if name in filled:
            if not isinstance(filled[name], str):
                raise ShapeError(f"{name} must be a string")
            return str(filled[name])
    return None


def _holds(whole: str, parts: list[str]) -> bool:
    return sum(map(len, parts)) >= TELLING and all(part.strip() in whole for part in parts)


def _is_rendering(text: str, parts: list[str], answer: list[Message]) -> bool:
    """Whether `text` is the row's other columns, written out for training as Alpaca's is."""
    if _holds(text, parts):
        return True
    right = text_of(answer[-1]).strip() if answer else ""
    ends_in_answer = bool(right) and right in text[-len(right) - TELLING :]
    return ends_in_answer and bool(parts) and all(part.strip() in text for part in parts)


def _history(filled: Cells) -> list[Message]:
    messages = []
    for pair in read_list(filled.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ShapeError("history must be a list of [question, answer] pairs")
        messages.append(_turn("user", pair[0]))
        messages.append(_turn("assistant", pair[1]))
    return messages


def _with_system(messages: list[Message], filled: Cells) -> list[Message]:
    system = filled.get("system") or filled.get("system_prompt")
    if system and messages and messages[0]["role"] != "system":
        return [_turn("system", system), *messages]
    return messages


def _answer_column(cells: Cells, named: Columns, chat: list[Message]) -> str | None:
    """The name of the column that holds the answer, though it may be blank in this row."""
    if named.answer:
        return named.answer if named.answer in cells else None
    is_answered = bool(chat) and chat[-1]["role"] == "assistant"
    for group in [OVERRIDING_ANSWERS] if is_answered else [ANSWERS, LABELS]:
        present = [name for name in group if name in cells and name not in named.prompt]
        filled = [name for name in present if as_text(cells[name]).strip()]
        if present:
            return (filled or present)[0]
    return None


def _answer(value: Any, name: str) -> list[Message]:
    """The assistant's messages. Empty if the value is blank."""
    messages = chat_in(value, name)
    if messages and messages[-1]["role"] == "assistant":
        return messages
    text = as_text(value)
    return [_turn("assistant", text)] if text.strip() else []


def _turn(role: str, content: Any) -> Message:
    return read_message({"role": role, "content": content})
