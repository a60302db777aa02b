"""The one reader of users' rows, for calibration, evaluation and tasks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from edgeproof.config.rows import NO_ANSWER, RowFile
from edgeproof.data.columns import listed
from edgeproof.data.files import MAX_ROW, Place, is_prose, read_entries
from edgeproof.data.messages import Message, ShapeError, Tool
from edgeproof.data.shapes import cells_of, interpret
from edgeproof.errors import InputError

MAX_ROWS = 2_000_000


@dataclass(frozen=True, slots=True)
class Row:
    place: Place
    index: int
    """Among the file's rows, from 0."""
    text: str | None
    """What to tokenize as it stands, in place of the messages."""
    messages: list[Message]
    """The prompt and the answer. Empty for a row of text alone."""
    tools: list[Tool] | None = None
    unread: tuple[str, ...] = ()
    """Its columns that play no part, but for those that number the rows."""
    answer_is_object: bool = False
    """Whether the answer was a JSON object or list, and not a string."""

    @property
    def answer(self) -> Message | None:
        """The right answer, with its `content` and any `tool_calls`."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            return self.messages[-1]
        return None

    @property
    def prompt(self) -> list[Message]:
        """The messages before the answer. Text alone is a user's message."""
        if not self.messages:
            return [{"role": "user", "content": (self.text or "").strip()}]
        return self.messages[:-1] if self.answer else self.messages


def read_rows(file: RowFile) -> Iterator[Row]:
    """Each row that is not blank, checked as it is read."""
    rows = _lines(file) if is_prose(file.path) else _shaped(file)
    count = 0
    for row in rows:
        count += 1
        if count > MAX_ROWS:
            raise InputError(
                f"{file.path} is over the limit of {MAX_ROWS:,} rows. Use a sample of it."
            )
        yield row
    if not count:
        raise InputError(f"{file.path} holds no text.")


def _lines(file: RowFile) -> Iterator[Row]:
    named = file.columns.prompt or file.columns.answer not in (None, NO_ANSWER)
    if named and not file.may_lack_columns:
        raise InputError(
            f"{file.path} is read as prose, which has no columns to name. Give a table the "
            "suffix of its kind: .csv, .tsv, .jsonl, .json or .parquet."
        )
    for index, (place, text) in enumerate(read_entries(file)):
        yield Row(place, index, text, [])


def _shaped(file: RowFile) -> Iterator[Row]:
    names: dict[str, None] = {}
    index = 0
    for place, entry in read_entries(file):
        try:
            cells = cells_of(entry)
            shape = interpret(cells, file)
            if shape:
                _check_text([shape.text, shape.messages, shape.tools])
        except ShapeError as error:
            raise InputError(f"{place}: {error}.") from None
        except RecursionError:
            raise InputError(f"{place}: the row is nested too deeply.") from None
        names |= dict.fromkeys(cells)
        if shape:
            yield Row(
                place,
                index,
                shape.text,
                shape.messages,
                shape.tools,
                shape.unread,
                shape.answer_is_object,
            )
            index += 1
    answer = file.columns.answer
    if names and answer not in (*names, None, NO_ANSWER) and not file.may_lack_columns:
        raise InputError(
            f"{file.path}: answer_column names {answer}, but the columns are {listed(names)}."
        )


def _check_text(values: object) -> None:
    text = json.dumps(values, ensure_ascii=False, default=str)
    if len(text) > MAX_ROW:
        raise ShapeError(f"the row is over the limit of {MAX_ROW:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise ShapeError(f"\\u{code:x} is half a surrogate pair, as from a cut emoji") from None
