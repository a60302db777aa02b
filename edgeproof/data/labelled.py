"""Rows for an encoder: texts with their labels, or queries with their right documents."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from edgeproof.config.rows import NO_ANSWER, Columns, RowFile
from edgeproof.data.columns import ANSWERS, CHATS, IDENTIFIER, LABELS, listed
from edgeproof.data.files import MAX_ROW, Place, is_prose, read_entries
from edgeproof.data.messages import ShapeError, as_text
from edgeproof.data.messages import text_of as content_of
from edgeproof.data.rows import MAX_ROWS
from edgeproof.data.shapes import Cells, cells_of, interpret
from edgeproof.errors import InputError
from edgeproof.records.encoding import CLASSIFIER, TAGGER, Encoding, Text, parts_of, text_of

FIRST = (
    *("text", "sentence", "query", "question", "anchor", "premise", "sentence1", "text1"),
    *("prompt", "instruction", "input", "tokens", "words"),
)
SECOND = ("text_pair", "hypothesis", "sentence2", "text2")
DOCUMENTS = ("document", "documents", "positive", "positives", "pos", "passage", "context")
NEGATIVES = ("negative", "negatives", "neg", *(f"negative_{at}" for at in range(1, 16)))
NAMED_LABELS = (*LABELS, "labels", "ner_tags", "tags", "score", "relevance")
KNOWN = (*FIRST, *SECOND, *DOCUMENTS, *NEGATIVES, *NAMED_LABELS)
IRRELEVANT = ("false", "no", "negative", "irrelevant")


@dataclass(frozen=True)
class Example:
    place: Place
    index: int
    text: Text
    words: tuple[str, ...] = ()
    """The text as it was split for its tags."""
    labels: tuple[str, ...] | None = None
    """The right one, all that apply, or one for each word."""
    documents: tuple[str, ...] = ()
    """Those that are right for it."""
    negatives: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()

    @property
    def has_answer(self) -> bool:
        return self.labels is not None or bool(self.documents)

    @property
    def spelling(self) -> tuple[str, ...]:
        return tuple(" ".join(part.split()) for part in parts_of(self.text))


def read_examples(file: RowFile, encoding: Encoding, most: int = MAX_ROWS) -> list[Example]:
    examples = list(islice(_examples(file, encoding), most + 1))
    if len(examples) > most:
        raise InputError(f"{file.path} is over the limit of {most:,} rows. Use a sample of it.")
    if not examples:
        raise InputError(f"{file.path} holds no text.")
    return examples


def _examples(file: RowFile, encoding: Encoding) -> Iterator[Example]:
    entries = read_entries(replace(file, columns=replace(file.columns, also=KNOWN)))
    index = 0
    for place, entry in entries:
        try:
            cells = {"text": entry.strip()} if is_prose(file.path) else cells_of(entry)
            example = _example(Example(place, index, ""), cells, file, encoding)
            if example:
                _check_text(example)
        except ShapeError as error:
            raise InputError(f"{place}: {error}.") from None
        except RecursionError:
            raise InputError(f"{place}: the row is nested too deeply.") from None
        if example:
            yield example
            index += 1


def _example(blank: Example, cells: Cells, file: RowFile, encoding: Encoding) -> Example | None:
    named = _named(cells, file)
    if not named.prompt and any(cells.get(name) for name in CHATS):
        cells = _from_chat(cells, file)
    filled = {name: value for name, value in cells.items() if as_text(value).strip()}
    if not filled:
        return None
    first = named.prompt[:1] or _found(cells, FIRST, named)
    if not first:
        raise ShapeError(
            f"the columns are {listed(cells)}, and a row needs text, query or tokens. Name the "
            "text's column with prompt_column (--prompt-column)"
        )
    if first[0] not in filled:
        raise ShapeError(f"its {first[0]} is empty")
    second = named.prompt[1:2] or (() if named.prompt else _found(cells, SECOND, named))
    answer = _answer_column(cells, named, encoding, taken=(*first, *second))

    example = _with_text(blank, cells[first[0]], encoding)
    read = {*first, *second, answer}
    if encoding.labels:
        if second and encoding.kind == CLASSIFIER:
            example = replace(example, text=text_of([str(example.text), as_text(cells[second[0]])]))
        if answer and (answer in filled or encoding.activation == "sigmoid"):
            example = replace(example, labels=tuple(_items(cells[answer])))
    else:
        column = second or _found(cells, DOCUMENTS, named)
        if not column and answer and (answer in DOCUMENTS or answer not in NAMED_LABELS):
            column = (answer,)
            answer = None
        example = _with_documents(example, filled, column[0] if column else None, answer)
        read |= {*column, *NEGATIVES}
    unread = (name for name in cells if name not in read and not IDENTIFIER.fullmatch(name))
    return replace(example, unread=tuple(unread))


def _with_text(blank: Example, value: Any, encoding: Encoding) -> Example:
    if encoding.kind != TAGGER and not isinstance(value, list):
        return replace(blank, text=as_text(value))
    words = _items(value)
    if len(words) == 1:
        words = words[0].split()
    return replace(blank, text=" ".join(words), words=tuple(words))


def _named(cells: Cells, file: RowFile) -> Columns:
    """Those of the user's names that apply to this row."""
    named = file.columns
    lacking = [
        name for name in (*named.prompt, named.answer) if name not in (*cells, None, NO_ANSWER)
    ]
    if len(named.prompt) > 2:
        raise ShapeError("prompt_column names more than the two texts of a pair")
    if lacking and not file.may_lack_columns:
        raise ShapeError(f"it has no {lacking[0]}. The columns are {listed(cells)}")
    return Columns(
        prompt=() if set(lacking) & set(named.prompt) else named.prompt,
        answer=None if named.answer in lacking else named.answer,
    )


def _found(cells: Cells, names: Sequence[str], named: Columns) -> tuple[str, ...]:
    return tuple(name for name in names if name in cells and name != named.answer)[:1]


def _answer_column(
    cells: Cells, named: Columns, encoding: Encoding, taken: Sequence[str]
) -> str | None:
    if named.answer:
        return None if named.answer == NO_ANSWER else named.answer
    names = (*NAMED_LABELS, *ANSWERS)
    return next((name for name in names if name in cells and name not in taken), None)


def _from_chat(cells: Cells, file: RowFile) -> Cells:
    """A chat's last question is the text, and its answer the label."""
    shape = interpret(cells, file)
    messages = shape.messages if shape else []
    said = {message["role"]: content_of(message) for message in messages}
    return {"text": said.get("user", ""), "label": said.get("assistant", "")}


def _with_documents(
    example: Example, filled: Cells, column: str | None, answer: str | None
) -> Example:
    """Beside a document, a label says whether it is a right one."""
    negatives = tuple(each for name in NEGATIVES for each in _items(filled.get(name)))
    label = as_text(filled.get(answer or "")).strip()
    if not column:
        return replace(example, labels=(label,) if label else None, negatives=negatives)
    documents = tuple(_items(filled.get(column)))
    if label and _is_irrelevant(label):
        return replace(example, negatives=documents + negatives)
    return replace(example, documents=documents, negatives=negatives)


def _is_irrelevant(label: str) -> bool:
    try:
        return float(label) < 0.5
    except ValueError:
        return label.lower() in IRRELEVANT


def _items(value: Any) -> list[str]:
    """A list's items, though a table's cell holds it as JSON, or else the one value."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            return [value]
    items = map(as_text, value if isinstance(value, list) else [value])
    return [item for item in items if item.strip()]


def _check_text(example: Example) -> None:
    text = "".join((*parts_of(example.text), *example.documents, *example.negatives))
    if len(text) > MAX_ROW:
        raise ShapeError(f"the row is over the limit of {MAX_ROW:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ShapeError("it has half a surrogate pair, as from a cut emoji") from None
