"""What a run shows in Prefect: its state and the table of results."""

from collections import Counter
from importlib.resources import files
from typing import Any

from jinja2 import Template
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.states import Completed, Failed, State

from edgeproof.errors import EdgeproofError
from edgeproof.outcome import Outcome
from edgeproof.tasks import task
from edgeproof.text.markdown import as_text
from edgeproof.text.names import printable

LAST_TASK = "show the results"


def line(outcome: Outcome) -> str:
    result = outcome.result()
    status = f"{result.status} (cached)" if result.cached else result.status
    return printable(f"{outcome.job.name} · {result.recipe}: {status}. {result.reason or ''}")


def state(outcomes: list[Outcome]) -> State[Any]:
    counts = Counter(outcome.status for outcome in outcomes)
    message = ", ".join(f"{count} {status}" for status, count in counts.items())
    return Completed(message=message) if set(counts) == {"passed"} else failed(message)


def failed(message: str, name: str = "Failed") -> State[Any]:
    return Failed(name=name, message=message, data=EdgeproofError(message))


@task(LAST_TASK)
def show(outcomes: list[Outcome], links: list[str | None], parent: str | None) -> None:
    create_markdown_artifact(table(outcomes, links), key="edgeproof-results", description="Results")
    if parent:
        create_link_artifact(parent, "This run in MLflow", key="edgeproof-mlflow")


def table(outcomes: list[Outcome], links: list[str | None]) -> str:
    source = (files(__package__) / "results.md.jinja").read_text(encoding="utf-8")
    template: Template = Template(source, trim_blocks=True)
    return template.render(outcomes=outcomes, links=links, text=as_text)
