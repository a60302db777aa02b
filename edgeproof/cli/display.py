"""Tables and JSON. Names and reasons are shown as text, never as markup."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgeproof.text.names import printable, safe_name

if TYPE_CHECKING:
    from edgeproof.api import Planned, Result
    from edgeproof.publish.listing import Listed
    from edgeproof.publish.release import Published
    from edgeproof.records.base import Record
    from edgeproof.records.manifest import Attempt
    from edgeproof.stages.compare import Comparison

COLOURS = {"passed": "green", "failed": "red", "error": "red"}
Metrics = Mapping[str, float | None]
DIFFERING = 20
PUBLICATIONS = {
    "published": "published: release {release} at {files}",
    "unchanged": "already published: release {release} at {files}",
    "held back": "held back after a rollback: {files} keeps {release}. --force publishes it",
}
FIGURES = {
    "task": ("task_score", ".1%"),
    "MB": ("size_mb", ".4g"),
    "KL": ("kl", ".2g"),
    "task KL": ("kl_task", ".2g"),
    "trim loss": ("vocabulary_loss", "+.1%"),
    "top-1": ("top1", ".1%"),
    "cosine": ("cosine", ".5f"),
    "score KL": ("label_kl", ".2g"),
    "same label": ("label_agreement", ".1%"),
    "same order": ("rank_agreement", ".1%"),
    "tok/s": ("decode_tok_s", ".0f"),
    "texts/s": ("texts_s", ".0f"),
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


def _print_json(rows: Sequence["Record"]) -> None:
    print(json.dumps([row.model_dump(mode="json") for row in rows], indent=1, allow_nan=False))


def results(rows: Sequence["Result"], as_json: bool) -> int:
    """Show the results, and return the exit code."""
    if as_json:
        _print_json(rows)
    else:
        shown = _measured([row.metrics for row in rows])
        cells = (
            [safe_name(r.model), r.recipe, _status(r), *_figures(r.metrics, shown)] for r in rows
        )
        table(("model", "recipe", "status", *shown), cells)
        for row in rows:
            line(f"\n{safe_name(row.model)} {row.recipe}:")
            for note in filter(None, notes(row)):
                line(f"  {note}")
    return int(any(row.status != "passed" for row in rows))


def _measured(rows: Sequence[Metrics]) -> list[str]:
    return [h for h, (name, _) in FIGURES.items() if any(row.get(name) is not None for row in rows)]


def _figures(metrics: Metrics, headings: Sequence[str]) -> list[str]:
    found = ((metrics.get(name), form) for name, form in map(FIGURES.__getitem__, headings))
    return ["" if value is None else format(value, form) for value, form in found]


def _status(row: "Result") -> str:
    count = row.metrics.get("checks_not_run")
    return (
        row.status + (" (cached)" if row.cached else "") + (f", {count} not run" if count else "")
    )


def notes(row: "Result") -> Iterator[str | None]:
    yield row.reason
    if row.advice:
        yield row.advice.text
        yield row.advice.command and f"  {row.advice.command}"
    yield from (_attempt(number, each) for number, each in enumerate(row.attempts, 1))
    if row.scoring:
        yield _task(row.metrics, row.scoring)
    if row.metrics.get("vocabulary") != row.metrics.get("vocabulary_original"):
        yield _vocabulary(row.metrics)
    yield from row.notes
    yield from (f"warning: {warning}" for warning in row.warnings)
    paths = {"artifact": row.path, "report": row.report, "final recipe": row.recipe_file}
    yield from (f"{name}: {path}" for name, path in paths.items() if path)
    for each in row.published:
        yield PUBLICATIONS[each.state].format(release=each.release, files=each.files)


def _attempt(number: int, attempt: "Attempt") -> str:
    from edgeproof.publish.figures import changes

    what = f"{attempt.remedy} ({changes(attempt.changes)})" if attempt.remedy else "as given"
    shown = _measured([attempt.metrics])
    figures = map(" ".join, zip(shown, _figures(attempt.metrics, shown), strict=True))
    ending = f". {attempt.reason}" if attempt.reason and not attempt.final else ""
    return f"attempt {number}, {what}: {', '.join([attempt.status, *figures])}{ending}"


def _task(metrics: Metrics, scoring: str) -> str:
    rows = f"task: {metrics['task_rows']:.0f} rows"
    if "task_score" in metrics:
        note = (
            f"{rows}, {scoring} scoring; the original scores {metrics['task_score_original']:.1%}"
        )
    else:
        agreement = metrics["task_agreement"]
        note = f"{rows} with no right answers; agreement with the original is {agreement:.1%}"
    if metrics.get("task_cut_off"):
        note += f"; {metrics['task_cut_off']:.0f} answers were cut off"
    return note


def _vocabulary(metrics: Metrics) -> str:
    from edgeproof.publish.figures import trimming_costs

    losses = ", ".join(f"{cost.loss} on {cost.text}" for cost in trimming_costs(metrics))
    return (
        f"vocabulary: {metrics['vocabulary']:,.0f} of {metrics['vocabulary_original']:,.0f} "
        f"tokens, with new ids. KL is over those alone. Cutting the others changes the loss by "
        f"{losses}."
    )


def release(verb: str, done: "Published") -> None:
    line(f"{verb} release {done.release} at {done.files}")
    for each in done.artifacts:
        line(f"  {each.recipe}, from {_source(each)}")


def _source(row: "Listed") -> str:
    return f"{row.source or 'an unknown source'}{f'@{row.revision[:12]}' if row.revision else ''}"


def releases(rows: Sequence["Listed"], as_json: bool) -> None:
    if as_json:
        return _print_json(rows)
    if not rows:
        line("There is no release there.")
    shown = _measured([row.metrics for row in rows])
    for location, held in groupby(rows, lambda row: row.location):
        line(location)
        cells = (
            [
                r.release,
                r.state,
                f"{r.published:%Y-%m-%d %H:%M}" if r.published else "",
                r.recipe,
                _source(r),
                *_figures(r.metrics, shown),
            ]
            for r in held
        )
        table(("release", "state", "date, UTC", "recipe", "source", *shown), cells)


def comparison(found: "Comparison", as_json: bool) -> None:
    if as_json:
        return _print_json([found])
    from edgeproof.publish.figures import marks

    sides = {"A": found.first, "B": found.second}
    shown = _measured([side.metrics for side in sides.values()])
    table(
        ("", "artifact", *shown),
        ([k, str(s.path), *_figures(s.metrics, shown)] for k, s in sides.items()),
    )
    line(f"\nThe same answer in {found.agreement:.1%} of {found.rows} rows.")
    if found.drop is not None and found.drop_error is not None:
        margin = f"{1.96 * found.drop_error:.3f} (95%)"
        line(f"With {found.scoring} scoring, B less A is {-found.drop + 0:+.3f} ± {margin}.")
    for pair in found.differing[:DIFFERING]:
        line(f"\nline {pair.line}: {_short(pair.prompt)}")
        for which, name in enumerate(sides):
            line(f"  {', '.join([name, *marks(pair, which)])}: {_short(pair.answers[which])}")
    more = len(found.differing) - DIFFERING
    if more > 0:
        line(f"\n--json has {more} more, and each in full.")


def _short(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 200 else f"{words[:199]}…"


def planned(rows: Sequence["Planned"], as_json: bool) -> int:
    if as_json:
        _print_json(rows)
    else:
        cells = [
            (
                safe_name(row.model),
                row.recipe,
                row.route or "",
                str(row.context or ""),
                f"{row.memory_gb} GB" if row.memory_gb else "",
                *(f"{mb:g} MB" if mb else "" for mb in (row.size_mb, row.device_mb)),
                "nothing: refused" if row.reason else ", ".join(row.to_run) or "nothing: cached",
            )
            for row in rows
        ]
        headings = ("model", "recipe", "route", "context", "memory", "download", "on a device")
        table((*headings, "to run"), cells)
        for row in rows:
            if row.reason:  # Below the table, so that its command is on one line.
                line(f"\n{safe_name(row.model)} {row.recipe}: {row.reason}")
    return 2 if any(row.reason for row in rows) else 0
