"""A model is not scored on the rows that it was calibrated on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgeproof.data.files import kind_of
from edgeproof.data.rows import Row, read_rows

TELLING = 20
"""A shorter line of a text file, such as a closing brace, recurs by chance."""


def check_rows(calibration: Path | None, scored: Path | None) -> list[str]:
    """Refuse a bad row in either file, and return warnings. They are published, so name no path."""
    if not (calibration and scored):
        for path in filter(None, (calibration, scored)):
            _keys(path)
        return []
    shared = shared_rows(calibration, scored)
    if not shared.any():
        return []
    if shared.all():
        return [
            f"Every row of {scored.name} is in the calibration file, {calibration.name}, so it "
            "gives no score. Use rows that are not."
        ]
    return [
        f"{shared.sum():,} of the {len(shared):,} rows of {scored.name} are in the calibration "
        f"file, {calibration.name}, and are left out of the score."
    ]


def held_out(path: Path, calibration: Path | None) -> Iterator[Row]:
    """The rows of `path` that are not in the calibration file."""
    if not calibration:
        return read_rows(path)
    shared = shared_rows(calibration, path)
    return (row for row, seen in zip(read_rows(path), shared, strict=True) if not seen)


def shared_rows(calibration: Path, scored: Path) -> np.ndarray:
    keys = _keys(scored)
    shared, chance = np.isin(keys, _keys(calibration)), keys % 2 == 1
    if kind_of(scored) == "text" and not shared.all():
        shared &= ~chance
    return shared


def _keys(path: Path) -> np.ndarray:
    """A hash of each row, odd for a short one."""
    spellings = (row.spelling() for row in read_rows(path))
    return np.fromiter((hash(each) & ~1 | (len(each) < TELLING) for each in spellings), np.int64)
