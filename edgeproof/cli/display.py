"""Progress, tables and JSON. Names and reasons are shown as text, never as markup."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgeproof.text.names import printable, safe_name

if TYPE_CHECKING:
    from edgeproof.api import Planned, Result
    from edgeproof.records.base import Record

COLOURS = {"passed": "green", "failed": "red", "error": "red"}
FIGURES = {
    "MB": ("size_mb", ".4g"),
    "KL": ("kl", ".2g"),
    "top-1": ("top1", ".1%"),
    "tok/s": ("decode_tok_s", ".0f"),
}


def line(text: str) -> None:
    print(printable(text), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell), COLOURS.get(cell, "")) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(grid)


@contextmanager
def progress(quiet: bool) -> Iterator[Callable[[str, str, str], None] | None]:
    if quiet:
        yield None
        return
    console, started = Console(stderr=True, soft_wrap=True), time.monotonic()
    with console.status("starting") as status:

        def show(model: str, recipe: str, stage: str) -> None:
            console.print(
                Text(f"{time.monotonic() - started:5.0f} s  {safe_name(model)} {recipe}: {stage}")
            )
            status.update(stage)

        yield show


def _print_json(rows: Sequence["Record"]) -> None:
    print(json.dumps([row.model_dump(mode="json") for row in rows], indent=1, allow_nan=False))


def results(rows: Sequence["Result"], as_json: bool) -> int:
    """Show the results, and return the exit code."""
    if as_json:
        _print_json(rows)
    else:
        table(("model", "recipe", "status", *FIGURES), map(_cells, rows))
        for row in rows:
            notes = [row.reason, row.path and str(row.path)]
            line(f"\n{safe_name(row.model)} {row.recipe}:")
            for note in filter(None, notes):
                line(f"  {note}")
    return int(any(row.status != "passed" for row in rows))


def _cells(row: "Result") -> list[str]:
    figures = ((row.metrics.get(name), form) for name, form in FIGURES.values())
    status = row.status + (" (cached)" if row.cached else "")
    if count := row.metrics.get("checks_not_run"):
        status += f", {count} not run"
    return [
        safe_name(row.model),
        row.recipe,
        status,
        *("" if x is None else format(x, f) for x, f in figures),
    ]


def planned(rows: Sequence["Planned"], as_json: bool) -> int:
    if as_json:
        _print_json(rows)
    else:
        cells = [
            (
                safe_name(row.model),
                row.recipe,
                str(row.context or ""),
                f"{row.memory_gb} GB" if row.memory_gb else "",
                row.reason or ", ".join(row.to_run) or "nothing: cached",
            )
            for row in rows
        ]
        table(("model", "recipe", "context", "memory", "to run"), cells)
    return 2 if any(row.reason for row in rows) else 0
