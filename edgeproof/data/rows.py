"""The one reader of users' rows, for calibration, evaluation and tasks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edgeproof.data.files import kind_of, read_records, where
from edgeproof.data.shapes import Message, ShapeError, Tool, interpret
from edgeproof.errors import InputError

MAX_ROWS = 2_000_000


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    """Where the row starts. In Parquet, its number."""
    number: int
    text: str | None
    """What to tokenize as it stands, in place of the messages."""
    messages: list[Message]
    """The prompt and the answer. Empty for a row of text alone."""
    tools: list[Tool] | None

    @property
    def where(self) -> str:
        return where(self.path, self.line, self.number)

    @property
    def answer(self) -> Message | None:
        """The right answer, with its `content` and any `tool_calls`."""
        last = self.messages[-1] if self.messages else None
        return last if last and last["role"] == "assistant" else None

    @property
    def prompt(self) -> list[Message]:
        return self.messages[:-1] if self.answer else self.messages

    def spelling(self) -> str:
        """The same for the same row in any shape and kind of file."""
        if self.text is not None:
            return self.text.strip()
        chat = [self.messages, self.tools]
        return json.dumps(chat, ensure_ascii=False, sort_keys=True, default=str)


def read_rows(path: Path) -> Iterator[Row]:
    """Each row, checked as it is read."""
    count, prose = 0, kind_of(path) == "text"
    for count, (line, record) in enumerate(read_records(path), 1):
        try:
            row = Row(path, line, count, *((record, [], None) if prose else interpret(record)))
            _check_unicode(row)
        except ShapeError as error:
            raise InputError(
                f"{where(path, line, count)}: {error}. Mend or remove the row."
            ) from None
        except RecursionError:
            raise InputError(f"{where(path, line, count)}: the row is nested too deeply.") from None
        if count > MAX_ROWS:
            raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Use a sample of it.")
        yield row
    if not count:
        raise InputError(f"{path} holds no text.")


def _check_unicode(row: Row) -> None:
    try:
        (row.text or "").encode()
        if row.messages:
            json.dumps([row.messages, row.tools], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        code = ord(error.object[error.start])
        if 0xDC80 <= code <= 0xDCFF:
            raise InputError(
                f"{row.where}: not UTF-8 text (byte {code & 0xFF:#x}). Save the file as UTF-8."
            ) from None
        raise ShapeError(f"\\u{code:x} is half a surrogate pair, as from a cut emoji") from None
