"""Windows of tokens from all over a file, of which little more is tokenized than is kept."""

import heapq
import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from os.path import commonprefix

from edgeproof.checkpoint.lead import Lead
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.rows import RowFile
from edgeproof.data.overlap import held_out
from edgeproof.data.rows import Row, read_rows
from edgeproof.data.sampling import rendered_pieces, sampled_rows, sampled_texts, spread_rank
from edgeproof.data.templates import accepted
from edgeproof.errors import InputError

LEAST_WINDOWS = 4
LEAST_TOKENS = 500
MOST_CHATS = 128
PASSAGE = 8192
"""The characters of text that evaluation takes from one place."""
SURPLUS = 4
"""Calibration chooses among more windows than it keeps, so that long rows do not fill it."""


def calibration_windows(
    file: RowFile,
    tokenizer: Tokenizer,
    count: int,
    length: int,
    seed: int,
    lead: Lead | None = None,
) -> list[list[int]]:
    """Up to `count` windows of `length` tokens, shuffled. A small file gives shorter ones."""
    prefix = lead.tokens if lead else tokenizer.prefix
    chance = random.Random(seed)
    wanted = SURPLUS * count * length
    rows = accepted(read_rows(file), tokenizer)
    stream, chat_starts = _joined(
        sampled_rows(rows, wanted, 4 * length, chance.random()), tokenizer, wanted
    )
    if len(stream) < LEAST_TOKENS:
        raise InputError(
            f"{file.path} has {len(stream)} tokens, and calibration needs {LEAST_TOKENS}. "
            "Add text, or leave `calibration` out to let the model write its own."
        )
    step = min(length - len(prefix), len(stream) // LEAST_WINDOWS)
    starts = list(_window_starts(len(stream), step, chat_starts))
    chance.shuffle(starts)
    windows = [prefix + stream[start : start + step] for start in starts]
    return _new_ones_first(windows)[:count]


def _joined(rows: Iterable[Row], tokenizer: Tokenizer, most: int) -> tuple[list[int], list[int]]:
    """Up to `most` of the rows' tokens, without BOS, and the place where each chat starts."""
    stream: list[int] = []
    chat_starts = []
    for row in rows:
        if row.text is None:
            chat_starts.append(len(stream))
        for text in rendered_pieces(row, tokenizer):
            stream += tokenizer.opening(text)[len(tokenizer.prefix) :]
            if len(stream) >= most:
                return stream[:most], chat_starts
    return stream, chat_starts


def _window_starts(total: int, step: int, chat_starts: list[int]) -> Iterator[int]:
    """A chat that one window cuts off starts the next, since an app never starts within one."""
    start = 0
    while start + step < total:
        yield start
        within = chat_starts[: bisect_right(chat_starts, start + step)]
        start = within[-1] if within and within[-1] > start else start + step
    yield total - step


def _new_ones_first(windows: list[list[int]]) -> list[list[int]]:
    """Repeats go last. They are parts of a long system prompt, which would fill most windows."""
    seen = set()
    new: list[list[int]] = []
    repeats: list[list[int]] = []
    for window in windows:
        (repeats if tuple(window) in seen else new).append(window)
        seen.add(tuple(window))
    return new + repeats


def evaluation_windows(
    file: RowFile,
    tokenizer: Tokenizer,
    tokens: int,
    length: int,
    calibration: RowFile | None = None,
    lead: Lead | None = None,
) -> list[list[int]]:
    """Up to `tokens` tokens, with one row in a window. Empty if calibration has every row."""
    windows = []
    for passage in _tokenized(held_out(file, calibration), tokenizer, tokens, PASSAGE, 0):
        start = 0
        while start < len(passage):
            first = passage[start : start + 1]
            prefix = lead.before(first, tokenizer) if lead else tokenizer.prefix
            step = length - len(prefix)
            window = (prefix + passage[start : start + step])[:tokens]
            start += step
            if len(window) > 1:  # One token has none to predict.
                windows.append(window)
                tokens -= len(window)
            if tokens < 2:
                return windows
    return windows


def answered_chats(
    file: RowFile, tokenizer: Tokenizer, tokens: int, context: int, calibration: RowFile | None
) -> Iterator[tuple[list[int], int]]:
    """Chats from all over a file, each with where its answer starts, until those hold `tokens`."""
    answered = (row for row in held_out(file, calibration) if row.answer and row.prompt)
    for row in heapq.nsmallest(MOST_CHATS, answered, key=lambda row: spread_rank(row.index)):
        chat = tokenizer.chat(row.messages, False, row.tools)[:context]
        prompt = tokenizer.chat(row.prompt, True, row.tools)
        start = max(1, len(commonprefix([chat, prompt])))
        if start < len(chat):
            yield chat[: start + tokens], start
            tokens -= len(chat) - start
        if tokens <= 0:
            return


def _tokenized(
    rows: Iterable[Row], tokenizer: Tokenizer, tokens: int, span: int, offset: float
) -> Iterator[list[int]]:
    """The tokens of each sampled passage, without BOS."""
    for text in sampled_texts(rows, tokenizer, tokens, span, offset):
        yield tokenizer.opening(text)[len(tokenizer.prefix) :]
