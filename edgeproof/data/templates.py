"""Rows as a model's chat template writes them, and the refusal of those that it cannot."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.rows import RowFile
from edgeproof.data.messages import Message
from edgeproof.data.rows import Row, read_rows
from edgeproof.errors import InputError

ANOTHER_CALL = {"function": {"name": "another", "arguments": {"another": 0}}}


def render(row: Row, tokenizer: Tokenizer) -> str:
    """The row's text as it stands, or else its whole chat."""
    if row.text is not None:
        return row.text
    try:
        return tokenizer.render(row.messages, answer=False, tools=row.tools)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None


def check_chats(file: RowFile, tokenizer: Tokenizer) -> None:
    """Refuse a chat that the model's template rejects."""
    for _ in accepted(read_rows(file), tokenizer):
        pass


def accepted(rows: Iterable[Row], tokenizer: Tokenizer) -> Iterator[Row]:
    """The rows, up to one that the template rejects.

    Templates judge a chat by its roles and fields, so only the first of each form is rendered.
    """
    forms = set()
    for row in rows:
        if row.text is None:
            form = (bool(row.tools), *map(_form, row.messages))
            if form not in forms:
                forms.add(form)
                _check_calls_are_shown(row, tokenizer)
        yield row


def _form(message: Message) -> tuple[object, ...]:
    calls = len(message.get("tool_calls", ()))
    return message["role"], type(message["content"]), calls, tuple(message)


def _check_calls_are_shown(row: Row, tokenizer: Tokenizer) -> None:
    """Refuse a row whose calls the template leaves out: other calls then give the same text."""
    text = render(row, tokenizer)
    changed = [_with_other_calls(message) for message in row.messages]
    if changed != row.messages and text == render(replace(row, messages=changed), tokenizer):
        raise InputError(
            f"{row.place}: the model's chat template leaves out tool_calls. "
            "Write the calls in content, as the model was trained to."
        )


def _with_other_calls(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [call | ANOTHER_CALL for call in message["tool_calls"]]}
