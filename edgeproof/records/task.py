"""A model's answers to the user's own task. They hold the user's text, so no manifest does."""

from typing import Literal

from edgeproof.records.base import Record

ANSWERS = "answers.json"
Scoring = Literal["exact", "json", "contains"]


class Answered(Record):
    index: int
    """The row's place in its file, from 0."""
    line: int
    prompt: str
    """The last message before the answer."""
    expected: str | None
    answer: str


class Answers(Record):
    rows: tuple[Answered, ...]
    asked: str
    """A digest of the prompts, whole."""
    prefill_tok_s: float | None = None
    decode_tok_s: float | None = None


class Pair(Record):
    """One row, as two models answered it: the original and an artifact, or two artifacts."""

    line: int
    prompt: str
    expected: str | None
    answers: tuple[str, str]
    right: tuple[bool, bool]
    same: bool


class Task(Record):
    """What a manifest says of the rows behind its task score."""

    file: str
    """The name, with no path."""
    digest: str
    """Of the prompts and right answers. Scores with one digest and scoring can be compared."""
    scoring: Scoring
    rows: int
