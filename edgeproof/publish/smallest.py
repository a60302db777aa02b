"""Which file of a sweep is published, and what to tell of that choice."""

import math
from collections.abc import Sequence

from edgeproof.checks.task import Z_95
from edgeproof.outcome import NOT_PUBLISHED, Advice, Outcome, Result
from edgeproof.publish.figures import number
from edgeproof.records.base import Record
from edgeproof.text.names import safe_name


class Conclusion(Record):
    headline: str
    notes: tuple[str, ...] = ()
    advice: Advice | None = None
    """What to do, if nothing passed or the chosen file could not be published."""


def download_mb(result: Result) -> float | None:
    """All that an app downloads, or None if no file was made."""
    return result.metrics.get("download_mb") or result.metrics.get("size_mb")


def is_sweep(jobs: Sequence[Outcome] | Sequence[Result]) -> bool:
    return any(each.chosen is not None for each in jobs)


def succeeded(results: Sequence[Result]) -> bool:
    """Whether every job passed or, in a sweep, the one that was chosen."""
    if is_sweep(results):
        return any(result.chosen and result.status == "passed" for result in results)
    return all(result.status == "passed" for result in results)


def smallest(results: Sequence[Result]) -> int | None:
    """The index of the smallest download that passed. Of equals, the higher score wins."""
    passed = [index for index, result in enumerate(results) if result.status == "passed"]
    return min(passed, key=lambda i: (_size(results[i]), -_score(results[i])), default=None)


def conclusion(results: Sequence[Result]) -> Conclusion:
    chosen = next((result for result in results if result.chosen), None)
    bound = _size(chosen) if chosen else math.inf
    notes = []
    for_task = [each for each in results if each.passes_task_budget and _size(each) < bound]
    if for_task:
        notes.append(
            f"{_described(min(for_task, key=_size))} would pass with --budget task, which proves "
            "a file for your task alone."
        )
    if not chosen:
        headline = "No file passed."
        return Conclusion(headline=headline, notes=tuple(notes), advice=_next_step(results))

    broken = sum(each.status == "error" and not each.chosen for each in results)
    if broken:
        notes.append(f"{broken} of {len(results)} did not compete, after a refusal or an error.")
    better = [each for each in results if each.status == "passed" and _outscores(each, chosen)]
    if better:
        notes.append(
            f"{_described(min(better, key=_size))} passed too, and scores clearly more. Each file "
            "is held to its own original: set min_task_score to hold all to one score."
        )
    headline = f"{_described(chosen)} is the smallest file that passes."
    advice = _explained(chosen) if chosen.status != "passed" else None
    return Conclusion(headline=headline, notes=tuple(notes), advice=advice)


def _next_step(results: Sequence[Result]) -> Advice:
    """That of the largest file, which is the likeliest to be brought to pass."""
    made = [result for result in results if download_mb(result)]
    return _explained(max(made, key=_size, default=results[-1]))


def _explained(result: Result) -> Advice:
    advice = result.advice or Advice(text="" if result.published else NOT_PUBLISHED)
    reason = (result.reason or "").rstrip(".")
    return advice.but(text=f"{result.recipe}: {reason}. {advice.text}".strip())


def _outscores(other: Result, chosen: Result) -> bool:
    """Whether it is of another model, and its score is higher by more than chance."""
    if other.model == chosen.model:
        return False
    rows = chosen.metrics.get("task_rows") or 1
    variance = sum(_score(each) * (1 - _score(each)) for each in (other, chosen)) / rows
    return _score(other) - _score(chosen) > Z_95 * math.sqrt(variance)


def _described(result: Result) -> str:
    figures = [f"{number(download_mb(result))} MB"]
    if "task_score" in result.metrics:
        figures.append(f"{_score(result):.1%} on the task")
    return f"{safe_name(result.model)} {result.recipe} ({', '.join(figures)})"


def _size(result: Result) -> float:
    return download_mb(result) or math.inf


def _score(result: Result) -> float:
    return result.metrics.get("task_score") or 0
