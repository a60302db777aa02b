"""What a run shows in Prefect: its state, its log and the page of results."""

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.states import Completed, Failed, State

from edgeproof.errors import EdgeproofError
from edgeproof.outcome import Advice, Outcome, Result
from edgeproof.publish.figures import changes
from edgeproof.publish.smallest import conclusion, download_mb, is_sweep, succeeded
from edgeproof.records.manifest import Attempt
from edgeproof.tasks import task
from edgeproof.text.markdown import as_text
from edgeproof.text.names import printable
from edgeproof.text.redact import redact
from edgeproof.tracking.report import task_figure, warnings_of

LAST_TASK = "show the results"
CANCELLED = "The run was stopped before this job ended. Run it again: finished stages are kept."
LINE_LENGTH = 52
"""The characters that fit beside Prefect's side panel, in a window of 1,280 pixels."""
CELL_LENGTH = 24


@dataclass(frozen=True)
class Row:
    outcome: Outcome
    link: str | None = None
    """To its report in MLflow."""
    cancelled: bool = False

    @cached_property
    def result(self) -> Result:
        result = self.outcome.result()
        return result.but(reason=CANCELLED, advice=None) if self.cancelled else result

    @property
    def title(self) -> str:
        return f"{self.outcome.job.name} · {self.outcome.job.recipe.name}"

    @property
    def status(self) -> str:
        if self.cancelled:
            return "cancelled"
        chosen = ", chosen" if self.result.chosen else ""
        cached = " (cached)" if self.result.cached else ""
        return f"{self.result.status}{chosen}{cached}"

    @property
    def is_for_task_alone(self) -> bool:
        return self.outcome.status == "passed" and self.outcome.job.recipe.budget == "task"


def explanation(result: Result) -> str:
    """Why a job did not pass, and what to do, a line for each."""
    return _lines(result.reason, *_steps(result.advice))


def line(outcome: Outcome) -> str:
    row = Row(outcome)
    return printable(f"{row.title}: {row.status}. {explanation(row.result)}")


def sweep_lines(outcomes: list[Outcome]) -> str:
    found = conclusion([outcome.result() for outcome in outcomes])
    places = (f"Published to {place}" for outcome in outcomes for place in outcome.published)
    return _lines(found.headline, *places, *found.notes, *_steps(found.advice))


def state(outcomes: list[Outcome]) -> State[Any]:
    results = [outcome.result() for outcome in outcomes]
    counts = Counter(result.status for result in results)
    message = ", ".join(f"{count} {status}" for status, count in counts.items())
    if is_sweep(results):
        message = _lines(f"{message}. {conclusion(results).headline}")
    return Completed(message=message) if succeeded(results) else failed(message)


def failed(message: str, name: str = "Failed") -> State[Any]:
    return Failed(name=name, message=message, data=EdgeproofError(message))


@task(LAST_TASK)
def show(rows: list[Row], parent: str | None) -> None:
    create_markdown_artifact(page(rows, parent), key="edgeproof-results", description="Results")
    if parent:
        create_link_artifact(parent, "This run's report in MLflow", key="edgeproof-mlflow")


def page(rows: list[Row], parent: str | None = None) -> str:
    """The results, in Markdown. `parent` is the link to the run's report."""
    results = [row.result for row in rows]
    concluded = is_sweep(results) and not any(row.cancelled for row in rows)
    return TEMPLATES.get_template("results.md.jinja").render(
        rows=rows,
        parent=parent,
        conclusion=conclusion(results) if concluded else None,
        warnings=warnings_of(results),
    )


def _steps(advice: Advice | None) -> list[str | None]:
    return [advice.text, advice.command] if advice else []


def _lines(*texts: str | None) -> str:
    return printable(redact("\n".join(filter(None, texts))))


def _block(text: str) -> str:
    """Code, which Prefect lets scroll. No text in it can close its fence."""
    text = _lines(text)
    fence = "`" * (3 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def _paragraph(text: str) -> str:
    """Prefect does not break a long word, such as a path, so text with one is set as code."""
    if all(len(word) <= LINE_LENGTH for word in text.split()):
        return as_text(redact(text))
    lines = textwrap.wrap(text, LINE_LENGTH, break_long_words=False, break_on_hyphens=False)
    return _block("\n".join(lines))


def _breakable(name: str) -> str:
    """With zero-width spaces, wherever a browser would find no other place to break it."""
    return re.sub(rf"[^\s-]{{{CELL_LENGTH}}}(?=[^\s-])", "\\g<0>\u200b", name)


def _figure(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _figures_of(attempt: Attempt) -> str:
    """What was measured of an attempt's file, or why there is none."""
    styles = {
        "task_score": "task {:.1%}",
        "kl": "KL {:.3g}",
        "top1": "top-1 {:.1%}",
        "cosine": "cosine {:.5f}",
        "label_kl": "KL {:.3g}",
        "size_mb": "{:.1f} MB",
    }
    measured = {name: value for name, value in attempt.metrics.items() if value is not None}
    texts = [style.format(measured[name]) for name, style in styles.items() if name in measured]
    return ", ".join(texts) or attempt.reason or ""


TEMPLATES = Environment(
    loader=PackageLoader("edgeproof.tasks", "."), undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.filters.update(text=as_text, paragraph=_paragraph, block=_block, breakable=_breakable)
TEMPLATES.filters.update(figure=_figure, figures_of=_figures_of, changes=changes)
TEMPLATES.filters.update(task_figure=task_figure, download_mb=download_mb)
