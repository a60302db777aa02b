"""The command `sweep`, and how its results are shown."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import edgeproof
from edgeproof.cli import display
from edgeproof.cli.options import Force, Json, Models, Waive, with_job_options
from edgeproof.cli.progress import shown_progress
from edgeproof.text.names import safe_name

if TYPE_CHECKING:
    from edgeproof.outcome import Result


@with_job_options
def sweep(
    models: Models,
    options: dict[str, Any],
    sizes: Annotated[
        list[str] | None,
        Option(metavar="MB,MB", help="The downloads to try. [default: from the smallest possible]"),
    ] = None,
    points: Annotated[
        int | None, Option(metavar="N", help="Without --sizes, files for each recipe. [default: 4]")
    ] = None,
    recipe: Annotated[
        list[str] | None, Option(help="A name or a file; repeatable. [default: xnnpack-8da4w]")
    ] = None,
    max_size: Annotated[
        float | None, Option(metavar="MB", help="The largest download to try.")
    ] = None,
    attempts: Annotated[
        int | None, Option(metavar="N", help="More files to try at each size. [default: 0]")
    ] = None,
    waive: Waive = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Try several sizes and recipes, and publish the smallest file that passes."""
    with shown_progress(quiet=json) as progress:
        results = edgeproof.sweep(
            models,
            recipe or (),
            sizes=sizes or (),
            points=points,
            max_size=max_size,
            attempts=attempts,
            **options,
            waive=waive or (),
            force=force,
            progress=progress,
        )
    raise typer.Exit(show(results, json))


def show(results: Sequence["Result"], as_json: bool) -> int:
    """Show any run's results, as a sweep's if they are, and return the exit code."""
    from edgeproof.publish.smallest import is_sweep, succeeded

    if is_sweep(results) and not as_json:
        _table(results)
        _conclusion(results)
    else:
        display.results(results, as_json)
    return int(not succeeded(results))


def _table(results: Sequence["Result"]) -> None:
    cells = [_cells(result) for result in results]
    headings = [heading for heading in cells[0] if any(row[heading] for row in cells)]
    if len({result.model for result in results}) == 1:
        headings.remove("model")
    display.table(headings, ([row[heading] for heading in headings] for row in cells))


def _cells(result: "Result") -> dict[str, str]:
    from edgeproof.checks.task import Z_95
    from edgeproof.publish.smallest import download_mb

    def figure(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    metrics = result.metrics
    score = figure(metrics.get("task_score"), ".1%")
    if score:
        score += f" ± {100 * Z_95 * (metrics.get('task_drop_error') or 0):.1f}"
    return {
        "model": safe_name(result.model),
        "recipe": result.recipe,
        "status": result.status,
        "MB": figure(download_mb(result), ".4g"),
        "task": score,
        "agreement": "" if score else figure(metrics.get("task_agreement"), ".1%"),
        "task KL": figure(metrics.get("kl_task"), ".2g"),
        "KL": figure(metrics.get("kl", metrics.get("label_kl")), ".2g"),
        "cosine": figure(metrics.get("cosine"), ".5f"),
        "tok/s": figure(metrics.get("decode_tok_s"), ".0f"),
    }


def _conclusion(results: Sequence["Result"]) -> None:
    from edgeproof.publish.smallest import conclusion

    found = conclusion(results)
    for result in results:
        if result.reason:
            display.line(f"\n{safe_name(result.model)} {result.recipe}: {result.reason}")
    display.line(f"\n{found.headline}")
    lines: list[str | None] = []
    for result in results:
        if result.chosen:
            lines += display.notes(result.but(reason=None, advice=None))
    lines += [f"plots: {results[0].sweep_report}", *found.notes]
    if found.advice:
        lines += [found.advice.text, found.advice.command]
    for text in filter(None, lines):
        display.line(f"  {text}")
