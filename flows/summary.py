"""What a run shows in Prefect: its progress, its state and the table of results."""

import re
import time
from collections import Counter
from importlib.resources import files
from typing import Any

from jinja2 import Environment
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.states import Completed, Failed, State

from edgeproof.records.outcome import Outcome
from edgeproof.tasks import step
from edgeproof.text.names import printable

LAST_TASK = "show the results"


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.shown_at = total, 0, 0.0
        self.artifact: Any = create_progress_artifact(0, description=f"0 of {total} jobs")

    def advance(self) -> None:
        self.done += 1
        if self.done == self.total or time.monotonic() - self.shown_at > 1:
            percent, text = 100 * self.done / self.total, f"{self.done} of {self.total} jobs"
            update_progress_artifact(self.artifact, percent, text)
            self.shown_at = time.monotonic()


def line(outcome: Outcome) -> str:
    result = outcome.result()
    status = f"{result.status} (cached)" if result.cached else result.status
    return printable(f"{outcome.job.name} · {result.recipe}: {status}. {result.reason or ''}")


def state(outcomes: list[Outcome]) -> State[Any]:
    counts = Counter(outcome.status for outcome in outcomes)
    message = ", ".join(f"{count} {status}" for status, count in counts.items())
    return (Completed if set(counts) == {"passed"} else Failed)(message=message)


@step(task_run_name=LAST_TASK)
def show(outcomes: list[Outcome], links: list[str | None], parent: str | None) -> None:
    create_markdown_artifact(table(outcomes, links), key="edgeproof-results", description="Results")
    if parent:
        create_link_artifact(parent, "This run in MLflow", key="edgeproof-mlflow")


def table(outcomes: list[Outcome], links: list[str | None]) -> str:
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = _as_text
    template = (files("edgeproof.flows") / "results.md.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(outcomes=outcomes, links=links)


def _as_text(text: str) -> str:
    """Markdown shows an entity as its character, and never reads it as markup or as a link."""
    words = " ".join(printable(text).split())
    return re.sub(r"[&<>\[\]`*_~|\\!#$:@]|(?<=www)\.", lambda m: f"&#{ord(m[0])};", words)
