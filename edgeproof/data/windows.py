"""Windows of tokens from all over a file, of which little more is tokenized than is kept."""

import heapq
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from edgeproof.data.files import kind_of
from edgeproof.data.overlap import held_out
from edgeproof.data.rows import Row, read_rows
from edgeproof.errors import InputError

if TYPE_CHECKING:
    from edgeproof.checkpoint.lead import Lead
    from edgeproof.checkpoint.tokenizer import Tokenizer

LEAST_ROWS, LEAST_TOKENS = 4, 500
PASSAGE = 8192
"""The characters of text that are taken from one place."""
PIECE = 2**16
"""The characters that are tokenized at once, at about 150 bytes of memory each."""
SURPLUS = 4
"""Calibration chooses among more windows than it keeps, so that long rows do not fill it."""
CHARACTERS_PER_TOKEN = 24
"""More than ordinary text has, even with the names of a chat's fields."""
GOLDEN = (5**0.5 - 1) / 2


def calibration_windows(
    path: Path,
    tokenizer: "Tokenizer",
    count: int,
    length: int,
    seed: int,
    lead: "Lead | None" = None,
) -> list[list[int]]:
    """Up to `count` windows of `length` tokens, shuffled. A small file gives shorter ones."""
    prefix = lead.tokens if lead else tokenizer.prefix
    chance = random.Random(seed)
    wanted = SURPLUS * count * length
    pieces = _sample(read_rows(path), tokenizer, wanted, 4 * length, chance.random())
    stream = list(islice(chain.from_iterable(pieces), wanted))
    if len(stream) < LEAST_TOKENS:
        raise InputError(
            f"{path} has {len(stream)} tokens, and calibration needs {LEAST_TOKENS}. "
            "Add text, or leave `calibration` out to let the model write its own."
        )
    step = min(length - len(prefix), len(stream) // LEAST_ROWS)
    starts = [min(at, len(stream) - step) for at in range(0, len(stream), step)]
    chance.shuffle(starts)
    return [prefix + stream[at : at + step] for at in starts[:count]]


def evaluation_windows(
    path: Path,
    tokenizer: "Tokenizer",
    tokens: int,
    length: int,
    calibration: Path | None = None,
    lead: "Lead | None" = None,
) -> list[list[int]]:
    """Up to `tokens` tokens, with one row in a window. Empty if calibration has every row."""
    windows = []
    for piece in _sample(held_out(path, calibration), tokenizer, tokens, PASSAGE, 0):
        at = 0
        while at < len(piece):
            prefix = lead.before(piece[at : at + 1], tokenizer) if lead else tokenizer.prefix
            step = length - len(prefix)
            window = (prefix + piece[at : at + step])[:tokens]
            at += step
            if len(window) > 1:  # One token has none to predict.
                windows.append(window)
                tokens -= len(window)
            if tokens < 2:
                return windows
    return windows


def check_chats(path: Path, tokenizer: "Tokenizer") -> None:
    """Refuse a chat that the model's template rejects."""
    for _ in _accepted(read_rows(path), tokenizer):
        pass


def _accepted(rows: Iterable[Row], tokenizer: "Tokenizer") -> Iterator[Row]:
    """Templates judge a chat by its roles and fields, so the first of each form is rendered."""
    forms = set()
    for row in rows:
        if row.text is None:
            turns = [
                (each["role"], type(each["content"]), len(each.get("tool_calls", ())), *each)
                for each in row.messages
            ]
            if (form := hash((bool(row.tools), *turns))) not in forms:
                forms.add(form)
                _check_calls(row, tokenizer)
        yield row


def _check_calls(row: Row, tokenizer: "Tokenizer") -> None:
    """A template that shows calls gives other text for other calls."""
    other = {"function": {"name": "another", "arguments": {"another": 0}}}
    changed = [
        each | {"tool_calls": [call | other for call in each["tool_calls"]]}
        if "tool_calls" in each
        else each
        for each in row.messages
    ]
    text = _render(row, tokenizer)
    if changed != row.messages and text == _render(replace(row, messages=changed), tokenizer):
        raise InputError(
            f"{row.where}: the model's chat template leaves out tool_calls. "
            "Write the calls in content, as the model was trained to."
        )


def _render(row: Row, tokenizer: "Tokenizer") -> str:
    if row.text is not None:
        return row.text
    try:
        return tokenizer.render(row.messages, answer=False, tools=row.tools)
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None


def _passages(rows: Iterable[Row], span: int) -> Iterator[Row]:
    """Chats whole, and text in lengths of about `span`. A text file's lines are joined again."""
    held: list[Row] = []
    size = 0
    for row in rows:
        if row.text is None:
            yield row
        elif kind_of(row.path) != "text":
            yield from (replace(row, text=part) for part in _cut(row.text, span))
        else:
            held.append(row)
            if (size := size + len(row.text)) >= span:
                yield replace(held[0], text="".join(each.text or "" for each in held))
                held, size = [], 0
    if held:
        yield replace(held[0], text="".join(each.text or "" for each in held).rstrip())


def _cut(text: str, span: int) -> Iterator[str]:
    """Before a space where there is one, so that no word is split."""
    start = 0
    while len(text) - start > span:
        end = text.rfind(" ", start + span // 2, start + span)
        end = start + span if end < 0 else end
        yield text[start:end]
        start = end
    yield text[start:]


def _sample(
    rows: Iterable[Row], tokenizer: "Tokenizer", tokens: int, span: int, offset: float
) -> Iterator[list[int]]:
    """Passages' tokens without BOS."""
    for text in sampled_texts(rows, tokenizer, tokens, span, offset):
        yield tokenizer.opening(text)[len(tokenizer.prefix) :]


def sampled_texts(
    rows: Iterable[Row], tokenizer: "Tokenizer", tokens: int, span: int, offset: float = 0
) -> Iterator[str]:
    """Passages and rendered chats, enough for `tokens`. The first few span the file already.

    Steps of the golden ratio rank the passages: those below any rank are evenly spaced.
    """
    kept: list[tuple[float, int, int, Row]] = []
    size = 0
    for index, row in enumerate(_passages(_accepted(rows, tokenizer), span)):
        length = len(row.text or str(row.messages))
        heapq.heappush(kept, (-((offset + index * GOLDEN) % 1), index, length, row))
        size += length
        while size - kept[0][2] >= CHARACTERS_PER_TOKEN * tokens:
            size -= heapq.heappop(kept)[2]
    for *_, row in sorted(kept, reverse=True):
        yield from _cut(_render(row, tokenizer), PIECE)
