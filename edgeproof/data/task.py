"""The rows of a task, and what is wrong with them before any model is at hand."""

import json
from itertools import islice

from edgeproof.config.rows import NO_ANSWER, RowFile
from edgeproof.data.columns import listed
from edgeproof.data.files import MAX_ROW
from edgeproof.data.messages import ROLES, Tool
from edgeproof.data.overlap import Calibrated
from edgeproof.data.rows import Row, read_rows
from edgeproof.errors import InputError

MAX_ROWS = 10_000
MOST_TOOLS = 256


def task_rows(file: RowFile, calibration: RowFile | None = None) -> list[Row]:
    """The file's rows, less those that the model was calibrated on."""
    rows = list(islice(read_rows(file), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(
            f"{file.path} is over a task's limit of {MAX_ROWS:,} rows. Use a sample of it."
        )
    for row in rows:
        _check_row(row)
    _check_answers_are_read(rows, file)
    calibrated = Calibrated(calibration)
    kept = [row for row in rows if row not in calibrated]
    if not kept:
        raise InputError(
            f"Every row of {file.path} is in the calibration file, so none can judge the task. "
            "Calibrate on other rows."
        )
    return kept


def _check_row(row: Row) -> None:
    if not row.prompt:
        raise InputError(f"{row.place}: the row has an answer and no prompt.")
    last = row.prompt[-1]["role"]
    if not row.answer and last not in ROLES:
        raise InputError(
            f"{row.place}: the last message's role is {last!r}, so it is no right answer. "
            "Call it assistant if it is one, and else user or tool."
        )
    if len(row.text or "") > MAX_ROW:
        raise InputError(f"{row.place}: the row is over the limit of {MAX_ROW:,} characters.")


def _check_answers_are_read(rows: list[Row], file: RowFile) -> None:
    """Refuse rows with no answers where one of their other columns may hold them."""
    unread = unread_columns(rows)
    if unread and not any(row.answer for row in rows) and file.columns.answer != NO_ANSWER:
        raise InputError(
            f"{file.path}: no row has a right answer, and these columns are not read: "
            f"{listed(unread)}. Name the answer's with answer_column (--answer-column). Or give "
            f"that as {NO_ANSWER}, to measure only agreement with the original."
        )


def unread_columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.unread))


def task_tools(file: RowFile | None) -> list[Tool]:
    """The first `MOST_TOOLS` different tools that its rows offer."""
    rows = task_rows(file) if file else []
    tools = {json.dumps(tool): tool for row in rows for tool in row.tools or ()}
    return list(tools.values())[:MOST_TOOLS]
