"""A model's answers to the user's own task. They hold the user's text, so no manifest does."""

from typing import Any, Literal, get_args

from edgeproof.records.base import Record

ANSWERS = "answers.json"
BuiltInScoring = Literal["whole", "exact", "json", "contains", "chrf"]
BUILT_IN_SCORINGS: tuple[BuiltInScoring, ...] = get_args(BuiltInScoring)
Measure = Literal["accuracy", "nearest neighbour", "recall@1"]
"""How an encoder's task is scored. Its rows decide."""
Scoring = Literal[BuiltInScoring, Measure, "function"]


class ToolCall(Record):
    name: str
    arguments: dict[str, Any]


class Said(Record):
    """An answer as it was written, and as an app would read it."""

    text: str
    """With its thoughts and its special tokens."""
    content: str
    """Without its thoughts, and without the calls that could be parsed."""
    calls: tuple[ToolCall, ...] = ()
    syntax: str | None = None
    """Whose way of writing calls it has."""
    cut_off: bool = False
    """Whether it ran out of room, which makes it no answer."""
    nulls_are_absent: bool = False
    """Whether it was an object in its row, to which an export may have added null fields."""


class Answered(Record):
    index: int
    """The row's place in its file, from 0."""
    line: int
    prompt: str
    """The last message before the answer."""
    expected: Said | None
    answer: Said


class Answers(Record):
    rows: tuple[Answered, ...]
    asked: str
    """A digest of the prompts, whole."""
    prefill_tok_s: float | None = None
    decode_tok_s: float | None = None
    measure: Measure | None = None
    texts_s: float | None = None


class Pair(Record):
    """One row, as two models answered it: the original and an artifact, or two artifacts."""

    line: int
    prompt: str
    expected: str | None
    answers: tuple[str, str]
    cut_off: tuple[bool, bool] = (False, False)
    scores: tuple[float, float] | None = None
    """Each from 0 to 1. None where the row has no right answer."""
    same: bool

    @property
    def both_wrong(self) -> bool:
        """Whether each answer scores under a half."""
        return self.scores is not None and max(self.scores) < 0.5


class Task(Record):
    """What a manifest says of the rows behind its task score."""

    file: str
    """The name, with no path."""
    digest: str
    """Of the prompts, the right answers and any function of the user's.

    Scores with one digest and scoring can be compared.
    """
    scoring: Scoring
    rows: int
    """Those behind the score, or behind the agreement if there is no score."""
    measures: Literal["score", "agreement"] = "score"
    """Rows with no right answers show only whether it answers as the original does."""
