"""The entries of a file, each with its place. The suffix alone says which kind of file it is."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from edgeproof.config.rows import RowFile, column_name
from edgeproof.data.columns import no_prompt, prompt_columns, read_columns
from edgeproof.data.messages import is_chat
from edgeproof.errors import InputError

MAX_BYTES = 64 * 2**20
MAX_ROW = 4 * 2**20
"""In characters."""
MAX_TITLES = 10
"""The lines that may stand above a table's header."""
JSON = (".jsonl", ".ndjson", ".json")
CSV = (".csv", ".tsv")
PARQUET = (".parquet", ".pq")


@dataclass(frozen=True, slots=True)
class Place:
    path: Path
    number: int
    """From 1."""
    unit: Literal["line", "row"] = "line"
    """Parquet and a JSON array have rows, and no lines to name."""

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


Entries = Iterator[tuple[Place, Any]]


def is_prose(path: Path) -> bool:
    return path.suffix.lower() not in (*JSON, *CSV, *PARQUET)


def read_entries(file: RowFile) -> Entries:
    """JSON values, a table's rows as dicts, or each line of prose with the blank ones after it."""
    path = file.path
    suffix = path.suffix.lower()
    try:
        _check_size(path, path.stat().st_size)
        if not path.is_file():
            raise InputError(
                f"{path} is not a file. Give one of JSONL, JSON, CSV, Parquet or text."
            )
        if suffix in PARQUET:
            yield from _parquet(file)
        elif suffix in JSON:
            yield from _json(path)
        elif suffix in CSV:
            yield from _csv(file)
        else:
            yield from _prose(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _check_size(path: Path, size: int, state: str = "") -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES >> 20} MiB{state}. Use a sample of it."
        )


def _read_text(path: Path) -> str:
    advice = "Save it as UTF-8. Unpack an archive first, and export a workbook as CSV."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{Place(path, line)}: not UTF-8 text. {advice}") from None
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, so it is not UTF-8 text. {advice}")
    return text


def _prose(path: Path) -> Entries:
    start = 0
    held: list[str] = []
    for number, line in enumerate(io.StringIO(_read_text(path)), 1):
        if line.strip():
            if held:
                yield Place(path, start), "".join(held)
            start = number
            held = [line]
        elif held:
            held.append(line)
    if held:
        yield Place(path, start), "".join(held)


def _json(path: Path) -> Entries:
    text = _read_text(path)
    if not text.strip():
        return
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        # More after a whole value is what a row on each line looks like.
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            yield from _json_lines(path, text)
            return
        raise _not_json(Place(path, getattr(error, "lineno", 1)), error) from None
    if isinstance(document, list) and not is_chat(document):
        for number, value in enumerate(document, 1):
            yield Place(path, number, "row"), value
    else:
        yield Place(path, 1), document


def _json_lines(path: Path, text: str) -> Entries:
    for number, line in enumerate(text.split("\n"), 1):
        row = line.lstrip("\ufeff").strip()  # Files that were joined with cat keep their BOMs.
        if not row:
            continue
        try:
            value = json.loads(row)
        except (ValueError, RecursionError) as error:
            raise _not_json(Place(path, number), error) from None
        yield Place(path, number), value


def _not_json(place: Place, error: Exception) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: the row is nested too deeply, or holds too long a number.")
    near = error.doc[max(0, error.pos - 30) : error.pos + 10]
    return InputError(
        f"{place}: not JSON ({error.msg.removesuffix(' at')}, near {near!r}). "
        "Write one JSON row a line, or one array."
    )


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter, as where a file was typed."""


def _csv(file: RowFile) -> Entries:
    csv.field_size_limit(max(MAX_BYTES, csv.field_size_limit()))
    lines = io.StringIO(_read_text(file.path)).readlines()
    header = _find_header(file, lines)
    if not header:
        return
    _check_names(str(Place(file.path, header.line)), header.names, file)
    reader = csv.reader(
        lines[header.line :],
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            end = header.line + reader.line_num
            if any(cell.strip() for cell in cells):
                _check_cells(cells, lines[start - 1 : end], header)
                yield Place(file.path, start), dict(zip(header.names, cells, strict=False))
            start = end + 1
    except csv.Error as error:
        raise InputError(
            f"{Place(file.path, start)}: not a CSV row ({error}). Put a cell that holds "
            f"{header.delimiter!r}, a quote or a line break in double quotes, and double its own "
            "quotes."
        ) from None


def _find_header(file: RowFile, lines: list[str]) -> Header | None:
    """The first line that names a prompt's column, below any titles. None if all are blank.

    Where none does, it is the line that looks most like a header, for the refusal to list.
    """
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(",;\t \n"))
    first = None
    for number, line in islice(filled, MAX_TITLES + 1):
        header = _as_header(file, number, line)
        first = first or header
        is_title = sum(map(bool, header.names)) < 2
        if not is_title or prompt_columns(file.columns).intersection(header.names):
            return header
    return first


def _as_header(file: RowFile, number: int, line: str) -> Header:
    """The line, split by the delimiter that gives the most known names, or else the most names."""
    known = read_columns(file.columns)
    delimiters = "\t,;" if file.path.suffix.lower() == ".tsv" else ",;\t"
    headers = []
    for delimiter in delimiters:
        spaced = f"{delimiter} " in line
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=spaced)
        headers.append(Header(number, [column_name(cell) for cell in cells], delimiter, spaced))
    return max(headers, key=lambda each: (len(known.intersection(each.names)), len(each.names)))


def _check_cells(cells: list[str], lines: list[str], header: Header) -> None:
    """Raise a csv.Error if the cells, read from `lines`, do not fit the header."""
    width = len(header.names)
    named_width = max(index for index, name in enumerate(header.names, 1) if name)
    if len(cells) < named_width or any(cell.strip() for cell in cells[named_width:]):
        raise csv.Error(f"it has {len(cells)} cells, and the header {named_width}")
    # Many tools write tabs between cells and give quotes no meaning.
    tabs = [line.count("\t") for line in lines if line.strip()]
    if header.delimiter == "\t" and width > 1 and len(tabs) > 1 and set(tabs) == {width - 1}:
        raise csv.Error(f"a quote opens a cell here that swallows the next {len(tabs) - 1} rows")


def _parquet(file: RowFile) -> Entries:
    import pyarrow
    from pyarrow import parquet

    path = file.path
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as table:
            names = table.schema_arrow.names
            _check_names(str(path), [column_name(name) for name in names], file)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            _check_size(path, sum(group.total_byte_size for group in groups), " once unpacked")
            wanted = [name for name in names if column_name(name) in read_columns(file.columns)]
            size = 0
            number = 0
            for batch in table.iter_batches(32, columns=wanted, use_threads=False):
                size += batch.nbytes
                _check_size(path, size, " once unpacked")
                for values in batch.to_pylist():
                    number += 1
                    yield Place(path, number, "row"), dict.fromkeys(names) | values
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _check_names(place: str, names: list[str], file: RowFile) -> None:
    if not prompt_columns(file.columns).intersection(names):
        raise InputError(f"{place}: {no_prompt(names, file.columns)}.")
    for name in read_columns(file.columns):
        if names.count(name) > 1:
            raise InputError(f"{place}: there are two {name} columns. Keep one.")
