"""One way to score a task's answers, whether it is built in or the user's own function."""

from collections.abc import Sequence
from functools import cached_property

from edgeproof.checks import matching
from edgeproof.checks.function import Case, call_function
from edgeproof.checks.wording import folded
from edgeproof.config.scoring import Function
from edgeproof.records.base import sha256
from edgeproof.records.task import Answered, BuiltInScoring, Measure, Said, Scoring

DEFAULT: BuiltInScoring = "whole"


class Scorer:
    def __init__(
        self, scoring: BuiltInScoring | Function | None, measure: Measure | None = None
    ) -> None:
        """An encoder's `measure` takes the place of any scoring: its answers are right or wrong."""
        self.measure = measure
        self.function = scoring if isinstance(scoring, Function) else None
        self.built_in = scoring if isinstance(scoring, str) else DEFAULT

    @property
    def name(self) -> Scoring:
        return self.measure or ("function" if self.function else self.built_in)

    @property
    def code(self) -> tuple[str, str] | None:
        """The name of the user's function, and the digest of its file."""
        return (self.function.name, sha256(self.function.path)) if self.function else None

    @cached_property
    def needs_expected(self) -> bool:
        """Whether it can score only the rows that have a right answer."""
        return call_function(self.function).needs_expected if self.function else True

    def can_score(self, row: Answered) -> bool:
        return row.expected is not None or not self.needs_expected

    def scores(self, rows: Sequence[Answered]) -> list[float]:
        """Each row's, from 0 to 1. They are all rows that it can score."""
        if self.measure:
            return [float(row.answer == row.expected) for row in rows]
        if self.function:
            return _function_scores(self.function, rows)
        rights = {row.expected.content for row in rows if row.expected}
        others = {" ".join(folded(right).split()) for right in rights}
        return [
            matching.score(self.built_in, row.expected, row.answer, row.prompt, others)
            for row in rows
            if row.expected
        ]

    def agree(self, first: Said, second: Said) -> bool:
        return first == second if self.measure else matching.agree(self.built_in, first, second)


def _function_scores(function: Function, rows: Sequence[Answered]) -> list[float]:
    """An answer that was cut off scores 0, and the function never sees it."""
    cases = [
        Case(line=row.line, prompt=row.prompt, expected=row.expected, answer=row.answer)
        for row in rows
        if not row.answer.cut_off
    ]
    scores = iter(call_function(function, cases).scores)
    return [0.0 if row.answer.cut_off else next(scores) for row in rows]
