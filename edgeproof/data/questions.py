"""A task's rows as prompts for one model, each with its right answer in that model's spelling."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from os.path import commonprefix

from edgeproof.checkpoint.replies import Reply, ReplyParser
from edgeproof.checkpoint.stop_strings import stop_strings, until_stop
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.rows import RowFile
from edgeproof.data.messages import Message, Tool, text_of
from edgeproof.data.rows import Row
from edgeproof.data.task import task_rows
from edgeproof.data.templates import accepted
from edgeproof.errors import InputError
from edgeproof.records.task import Said, ToolCall

ANSWER_TOKENS = 256
"""The room for an answer with no thought, or twice the right one's length if that is more."""
OPEN_MARK = re.compile(r"(<[^<>\s]*|\[[A-Z_/]*)\Z")


@dataclass(frozen=True)
class Question:
    index: int
    line: int
    text: str
    """The last message before the answer."""
    rendered: str
    prompt: list[int]
    tools: list[Tool] | None
    expected: Said | None
    room: int
    """The tokens that an answer may take if it has no thought."""
    room_to_think: int
    """The rest of the context."""


def questions(
    file: RowFile, tokenizer: Tokenizer, context: int, calibration: RowFile | None = None
) -> Iterator[Question]:
    """A question for each row that is not in the calibration file."""
    parser = ReplyParser(tokenizer)
    for row in accepted(task_rows(file, calibration), tokenizer):
        try:
            rendered = tokenizer.render(row.prompt, True, row.tools)
            expected = _expected(row, row.answer, rendered, parser) if row.answer else None
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None
        prompt = tokenizer.encode(rendered)
        length = len(tokenizer.encode(expected.text)) if expected else 0
        if len(prompt) + length >= context:
            raise InputError(
                f"{row.place}: the prompt and its answer take {len(prompt) + length} tokens, and "
                f"the context is {context}. Set a longer context, or remove the row."
            )
        rest = context - len(prompt)
        yield Question(
            index=row.index,
            line=row.place.number,
            text=text_of(row.prompt[-1]),
            rendered=rendered,
            prompt=prompt,
            tools=row.tools,
            expected=expected,
            room=min(rest, max(ANSWER_TOKENS, 2 * length)),
            room_to_think=rest,
        )


def as_said(text: str, reply: Reply) -> Said:
    """The record of an answer's text, and of what was parsed from it."""
    calls = tuple(ToolCall(name=call.name, arguments=call.arguments) for call in reply.calls)
    return Said(text=text, content=reply.content, calls=calls, syntax=reply.syntax)


def _expected(row: Row, answer: Message, rendered: str, parser: ReplyParser) -> Said | None:
    """The right answer, parsed as the model's will be. None if it is empty.

    Calls go through the template first, so both sides lose what its syntax cannot say, as types.
    """
    if answer.get("tool_calls"):
        before, text = _last_turn(row, rendered, parser.tokenizer)
    else:
        before = ""
        text = text_of(answer)
    expected = as_said(text, parser.parse(text, before, row.tools))
    if not expected.content and not expected.calls:
        return None
    return expected.but(nulls_are_absent=row.answer_is_object)


def _last_turn(row: Row, rendered: str, tokenizer: Tokenizer) -> tuple[str, str]:
    """The rendered chat before its answer, and that answer up to the turn's end."""
    whole = tokenizer.render(row.messages, False, row.tools)
    before = commonprefix([rendered, whole])
    if before != rendered:
        # Gemma 4's prompt ends in an empty thought, whose mark starts as that of a call does.
        before = OPEN_MARK.sub("", before)
    turn = tokenizer.encode(whole[len(before) :])
    said = list(takewhile(lambda token: token not in tokenizer.stop_ids, turn))
    text = tokenizer.decode(said, special=True)
    return before, "".join(until_stop([text], stop_strings(tokenizer)))
