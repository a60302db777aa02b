"""A task's rows as prompts for one model, each with its right answer in that model's spelling."""

import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING

from edgeproof.data.overlap import held_out, shared_rows
from edgeproof.data.rows import Row, read_rows
from edgeproof.data.shapes import Message, Tool
from edgeproof.data.windows import GOLDEN, check_chats
from edgeproof.errors import InputError

if TYPE_CHECKING:
    from edgeproof.checkpoint.tokenizer import Tokenizer

MAX_ROWS, MOST_CHATS = 10_000, 128
MOST_TOOLS = 256
ANSWER_TOKENS = 128
"""The room for an answer, or twice the right one's length if that is more."""


@dataclass(frozen=True)
class Question:
    index: int
    line: int
    text: str
    """The last message before the answer."""
    prompt: list[int]
    expected: str | None
    most: int


def task_rows(path: Path, calibration: Path | None = None) -> list[tuple[int, Row]]:
    """With their places in the file, less those that the model was calibrated on."""
    rows = list(islice(read_rows(path), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} is over a task's limit of {MAX_ROWS:,} rows. Use a sample of it.")
    for row in rows:
        if row.messages and not row.prompt:
            raise InputError(f"{row.where}: the row has an answer and no prompt.")
    shared = shared_rows(calibration, path) if calibration else [False] * len(rows)
    kept = [(i, row) for i, row in enumerate(rows) if not shared[i] and row.spelling()]
    if not kept:
        raise InputError(
            f"Every row of {path} is in the calibration file, so none can judge the task. "
            "Calibrate on other rows."
        )
    return kept


def task_tools(path: Path | None) -> list[Tool]:
    """The first `MOST_TOOLS` different tools that its rows offer."""
    rows = task_rows(path) if path else []
    tools = {json.dumps(tool): tool for _, row in rows for tool in row.tools or ()}
    return list(tools.values())[:MOST_TOOLS]


def questions(
    path: Path, tokenizer: "Tokenizer", context: int, calibration: Path | None = None
) -> Iterator[Question]:
    rows = task_rows(path, calibration)
    check_chats(path, tokenizer)
    for index, row in rows:
        messages = row.prompt or [{"role": "user", "content": row.spelling()}]
        try:
            head = tokenizer.render(messages, True, row.tools)
            expected = row.answer and _spelled(row, row.answer, head, tokenizer)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        prompt, length = tokenizer.encode(head), len(tokenizer.encode(expected or ""))
        if len(prompt) + length >= context:
            raise InputError(
                f"{row.where}: the prompt and its answer take {len(prompt) + length} tokens, and "
                f"the context is {context}. Set a longer context, or remove the row."
            )
        text, most = _text(messages[-1]), max(ANSWER_TOKENS, 2 * length)
        yield Question(
            index, row.line, text, prompt, expected or None, min(most, context - len(prompt))
        )


def _text(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _spelled(row: Row, answer: Message, head: str, tokenizer: "Tokenizer") -> str:
    if not answer.get("tool_calls"):
        return _text(answer)
    whole = tokenizer.render(row.messages, False, row.tools)
    turn = tokenizer.encode(whole[len(commonprefix([head, whole])) :])
    said = list(takewhile(lambda token: token not in tokenizer.stop_ids, turn))
    return tokenizer.decode(said, special=True)


def answered_chats(
    path: Path, tokenizer: "Tokenizer", tokens: int, context: int, calibration: Path | None
) -> Iterator[tuple[list[int], int]]:
    """Chats from all over a file, each with where its answer starts, until those hold `tokens`."""
    rows = enumerate(row for row in held_out(path, calibration) if row.answer and row.prompt)
    for _, row in heapq.nsmallest(MOST_CHATS, rows, key=lambda pair: pair[0] * GOLDEN % 1):
        whole = tokenizer.chat(row.messages, False, row.tools)[:context]
        start = max(1, len(commonprefix([whole, tokenizer.chat(row.prompt, True, row.tools)])))
        if start < len(whole):
            yield whole[: start + tokens], start
            if (tokens := tokens - (len(whole) - start)) <= 0:
                return
