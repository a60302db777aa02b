"""Passages from all over a file, of which little more is held than is asked for."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.data.files import is_prose
from edgeproof.data.rows import Row
from edgeproof.data.templates import accepted, render

PIECE = 2**16
"""The characters that are tokenized at once, at about 150 bytes of memory each."""
CHARACTERS_PER_TOKEN = 24
"""More than ordinary text has, even with the names of a chat's fields."""
GOLDEN = (5**0.5 - 1) / 2


def spread_rank(index: int, offset: float = 0) -> float:
    """A rank from 0 to 1, by steps of the golden ratio. Those below any rank are evenly spaced."""
    return (offset + index * GOLDEN) % 1


@dataclass(frozen=True, order=True)
class Candidate:
    merit: float
    size: int = field(compare=False)
    row: Row = field(compare=False)


def sampled_rows(rows: Iterable[Row], tokens: int, span: int, offset: float = 0) -> list[Row]:
    """Chats, and texts of about `span` characters, enough for `tokens`.

    The first few span the file already.
    """
    kept: list[Candidate] = []  # A heap, with the first to go on top.
    size = 0
    for index, row in enumerate(_passages(rows, span)):
        candidate = Candidate(-spread_rank(index, offset), len(row.text or str(row.messages)), row)
        heapq.heappush(kept, candidate)
        size += candidate.size
        while size - kept[0].size >= CHARACTERS_PER_TOKEN * tokens:
            size -= heapq.heappop(kept).size
    return [candidate.row for candidate in sorted(kept, reverse=True)]


def sampled_texts(
    rows: Iterable[Row], tokenizer: Tokenizer, tokens: int, span: int, offset: float = 0
) -> Iterator[str]:
    """The same sample, with its chats rendered."""
    for row in sampled_rows(accepted(rows, tokenizer), tokens, span, offset):
        yield from rendered_pieces(row, tokenizer)


def rendered_pieces(row: Row, tokenizer: Tokenizer) -> Iterator[str]:
    """The row's text or rendered chat, in parts that are small enough to tokenize."""
    return _cut(render(row, tokenizer), PIECE)


def _passages(rows: Iterable[Row], span: int) -> Iterator[Row]:
    """Chats whole, and text in lengths of about `span`. A text file's lines are joined again."""
    lines: list[Row] = []
    size = 0
    for row in rows:
        if row.text is None:
            yield row
            continue
        for text in _cut(row.text, span):
            part = replace(row, text=text)
            if not is_prose(row.place.path):
                yield part
                continue
            lines.append(part)
            size += len(text)
            if size >= span:
                yield replace(lines[0], text=_joined(lines))
                lines = []
                size = 0
    if lines:
        yield replace(lines[0], text=_joined(lines).rstrip())


def _joined(lines: list[Row]) -> str:
    return "".join(line.text or "" for line in lines)


def _cut(text: str, span: int) -> Iterator[str]:
    """Parts of `span` characters at most, cut before a space where there is one."""
    start = 0
    while len(text) - start > span:
        space = text.rfind(" ", start + span // 2, start + span)
        end = start + span if space < 0 else space
        yield text[start:end]
        start = end
    yield text[start:]
