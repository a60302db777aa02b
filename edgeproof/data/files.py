"""A file's records with their line numbers, read a few at a time."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from edgeproof.data.shapes import COLUMNS, SHAPES, is_message
from edgeproof.errors import InputError

MAX_BYTES = 64 * 2**20
MAX_ROW = 4 * 2**20
"""In characters."""
LINE = 8192
"""A longer line of prose is read in parts."""
KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
}
CELL, COLUMN = r'(?:"[\w -]*"|[\w-]+)', f"(?:{'|'.join(sorted(COLUMNS))})"
HEADER = rf',?{CELL}([,;\t]{CELL})+|{COLUMN}([,;] {COLUMN})+|,?"?(?-i:text|prompt|messages)"?'
SIGNS = {
    ("Parquet", ".parquet"): "PAR1",
    ("JSON", ".jsonl"): r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]',
    ("CSV", ".csv"): rf"(?i)[\r\n]*(?=.*[a-z])({HEADER})\r?\n",
}
"""How each kind of file starts."""
ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined with cat keep their BOMs.

Records = Iterator[tuple[int, Any]]


def kind_of(path: Path) -> str:
    return KINDS.get(path.suffix.lower(), "text")


def where(path: Path, line: int, number: int = 0) -> str:
    """With the row's number where lines do not tell rows apart, as in an array on one line."""
    kind = kind_of(path)
    if kind == "Parquet":
        return f"{path}, row {line}"
    return f"{path}, line {line}" + f", row {number}" * (kind == "JSON" and number > line)


def read_records(path: Path) -> Records:
    """Text gives each line with the blank ones after it. Parquet numbers its rows instead."""
    try:
        _check_size(path, path.stat().st_size)
        _check_kind(path)
        if kind_of(path) == "Parquet":
            yield from _parquet(path)
            return
        # A byte that is not UTF-8 becomes half a surrogate pair, which is refused with its line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from {"JSON": _json, "CSV": _csv, "text": _text}[kind_of(path)](path, file)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _check_size(path: Path, size: int, state: str = "") -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES >> 20} MiB{state}. Use a sample of it."
        )


def _check_kind(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give one of JSONL, JSON, CSV, Parquet or text.")
    with path.open("rb") as file:
        head = file.read(4096).removeprefix(b"\xef\xbb\xbf")
    for (kind, suffix), sign in SIGNS.items():
        if kind != kind_of(path) and re.match(sign.encode(), head):
            raise InputError(f"{path} looks like {kind}. Rename it to end in {suffix}.")
    if head.startswith(ARCHIVES):
        raise InputError(f"{path} is an archive or a workbook. Unpack it, or export it as CSV.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if kind_of(path) != "Parquet" and b"\0" in head:
        raise InputError(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")


def _text(path: Path, file: TextIO) -> Records:
    held, start, number = "", 0, 1
    while line := file.readline(LINE):
        if line.strip():
            if held:
                yield start, held
            held, start = line, number
        elif held and len(held) < 2 * LINE:
            held += line
        number += line.endswith("\n")
    if held:
        yield start, held


class _JsonStream:
    """`json` reads whole strings, so this keeps the longest row allowed in front of it."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file, self.decoder = path, file, json.JSONDecoder()
        self.text, self.at, self.line, self.ended = "", 0, 1, False

    def move(self, to: int) -> str:
        """Go to the first character from there that is not white space, and return it."""
        while True:
            to = SPACE.match(self.text, to).end()  # type: ignore[union-attr]
            self.line += self.text.count("\n", self.at, to)
            self.at = to
            if self.ended or len(self.text) - to > MAX_ROW:
                return self.text[to : to + 1]
            more = self.file.read(MAX_ROW // 4)
            self.text, self.at, to, self.ended = self.text[to:] + more, 0, 0, not more

    def value(self, at: int) -> tuple[Any, int]:
        try:
            return self.decoder.raw_decode(self.text, at)
        except json.JSONDecodeError as error:
            if not self.ended and self.text.find("\n", error.pos) < 0:
                raise self.refusal(f"the row is over {MAX_ROW:,} characters") from None
            line = self.line + self.text.count("\n", self.at, error.pos)
            near = self.text[max(at, error.pos - 30) : error.pos + 10]
            fault = f"{error.msg.removesuffix(' at')} in line {line}, near {near!r}"
            raise self.refusal(f"not JSON ({fault})") from None
        except (ValueError, RecursionError):
            raise self.refusal("the row is nested too deeply, or holds too long a number") from None

    def refusal(self, fault: str) -> InputError:
        return InputError(
            f"{where(self.path, self.line)}: {fault}. Write one JSON row a line, or one array."
        )


def _json(path: Path, file: TextIO) -> Records:
    stream = _JsonStream(path, file)
    following, array = stream.move(0), False
    if following == "[":  # All of the rows, unless this row is a bare list of messages.
        first = SPACE.match(stream.text, stream.at + 1).end()  # type: ignore[union-attr]
        array = stream.text.startswith("]", first) or not is_message(stream.value(first)[0])
        following = stream.move(first) if array else following
    while following and not (array and following == "]"):
        value, end = stream.value(stream.at)
        yield stream.line, value
        following = stream.move(end)
        if array and following == ",":
            following = stream.move(stream.at + 1)
        elif array and following != "]":
            break
    if array and following != "]":
        raise stream.refusal("not JSON (a comma or the array's closing ] is missing)")
    if array and stream.move(stream.at + 1):
        raise stream.refusal("not JSON (there is more after the array's closing ])")


def _csv(path: Path, file: TextIO) -> Records:
    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    line, header = 0, ""
    while not header.strip(",;\t \n"):
        line += 1
        if not (header := file.readline(LINE)):
            return
    layouts = {
        mark: [cell.strip().lower() for cell in next(csv.reader([header], delimiter=mark))]
        for mark in ("\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
    }
    mark, names = max(layouts.items(), key=lambda layout: len(COLUMNS.intersection(layout[1])))
    _check_columns(where(path, line), names)
    reader = csv.reader(file, delimiter=mark, strict=True, skipinitialspace=f"{mark} " in header)
    line = first = line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
                named = zip(names, cells, strict=False)
                yield line, {name: cell for name, cell in named if cell or name == "text"}
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{where(path, line)}: not a CSV row ({error}). Put a cell that holds {mark!r}, "
            "a quote or a line break in double quotes, and double its own quotes."
        ) from None


def _parquet(path: Path) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            names = {name: name.strip().lower() for name in file.schema_arrow.names}
            _check_columns(str(path), list(names.values()))
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_size(path, sum(group.total_byte_size for group in groups), " once unpacked")
            columns, size, number = [name for name in names if names[name] in COLUMNS], 0, 0
            for batch in file.iter_batches(32, columns=columns, use_threads=False):
                _check_size(path, size := size + batch.nbytes, " once unpacked")
                for row in batch.to_pylist():
                    yield (number := number + 1), _without_nulls(row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every field that any other has, a tool's arguments too."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _check_columns(place: str, names: list[str]) -> None:
    known = [name for name in names if name in COLUMNS]
    if not known:
        found = ", ".join(names)[:200]
        raise InputError(
            f"{place}: the columns are {found!r}, but a row needs {SHAPES}. "
            "Rename a column, and put nothing above the header."
        )
    if twice := [name for name in known if known.count(name) > 1]:
        raise InputError(f"{place}: there are two {twice[0]} columns. Keep one.")
