"""What the checks measure. No limit is applied here, so a changed gate measures nothing again."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from edgeproof.records.base import Record

Figure = Annotated[
    float | None, BeforeValidator(lambda x: x if x is None or math.isfinite(x) else None)
]
"""None stands for NaN and infinity, which JSON lacks. It fails every limit."""
Gate = Literal["parity", "long-context", "generation", "runtime", "task", "vocabulary"]
Status = Literal["passed", "failed", "not applicable", "not run"]
ON_TASK_ROWS = " on the task's rows"
"""Ends the name of each check of closeness that the budget `task` judges by."""
ON_EVALUATION = " on the evaluation text"


class Measurement(Record):
    gate: Gate
    name: str
    value: Figure = None
    baseline: Figure = None
    """What the value is divided by, where the limit is on a ratio of two KLs."""
    limit: str | None = None
    """The field of `Gates` that bounds the value."""
    status: Status | None = None
    """Set where no limit decides: a yes-or-no check, or one that did not run."""
    detail: str = ""
    kl: tuple[tuple[int, Figure], ...] = ()
    """(position, KL) behind a mean, from which a failure's start is found."""
    position: int | None = None


class Sample(Record):
    prompt: str
    original: str | None
    artifact: str


class Example(Record):
    """One rendered prompt with its greedy answer, to test an app against."""

    prompt: str
    ids: list[int]
    answer: str = ""
    answer_ids: list[int] = []  # noqa: RUF012
    messages: list[dict[str, Any]] | None = None
    """The chat that the prompt was rendered from. None if it is plain text."""
    tools: list[dict[str, Any]] | None = None


class Serving(Record):
    """How the servers that run a GGUF file must be started, as the checks started them."""

    thinking: bool | None = None
    """Whether the model was trained to think. None if its template has no such switch."""
    drops_thoughts: bool = False
    """Whether training left out earlier turns' thoughts, which llama-server would keep."""
    stop_strings: tuple[str, ...] = ()
    """The text that ends a turn, where no token does."""
    ollama: bool = False
    """Whether it has a Modelfile."""
    ollama_tools: bool = False

    @property
    def flags(self) -> list[str]:
        """For llama-server and llama-cli."""
        flags = ["--reasoning", "off"] if self.thinking is False else []
        if self.drops_thoughts:
            flags.append("--no-reasoning-preserve")
        for stop in self.stop_strings:
            flags += ["--reverse-prompt", stop]
        return flags


class Evidence(Record):
    measurements: tuple[Measurement, ...] = ()
    metrics: dict[str, Figure] = {}  # noqa: RUF012
    samples: tuple[Sample, ...] = ()
    example: Example | None = None
    serving: Serving | None = None
    warnings: tuple[str, ...] = ()
    """What a user should know, and fails nothing. They are published, so they name no path."""

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            measurements=self.measurements + other.measurements,
            metrics=self.metrics | other.metrics,
            samples=self.samples + other.samples,
            example=self.example or other.example,
            serving=self.serving or other.serving,
            warnings=self.warnings + other.warnings,
        )

    def revised(self, other: "Evidence") -> "Evidence":
        """The sum, in which the other's measurements take the place of those of their names."""
        both = self + other
        by_name = {(each.gate, each.name): each for each in both.measurements}
        return both.but(measurements=tuple(by_name.values()))


def confirm(
    gate: Gate, name: str, holds: bool, fault: str, position: int | None = None
) -> Measurement:
    """A yes-or-no check. `fault` says what is wrong if it does not hold."""
    if holds:
        return Measurement(gate=gate, name=name, status="passed")
    return Measurement(gate=gate, name=name, status="failed", detail=fault, position=position)


def not_applicable(gate: Gate, name: str, why: str) -> Measurement:
    return Measurement(gate=gate, name=name, status="not applicable", detail=why)


def not_run(gate: Gate, name: str, why: str) -> Measurement:
    """A check whose program is missing. `name` starts with the program's, as "node: stops" does."""
    return Measurement(gate=gate, name=name, status="not run", detail=why)
