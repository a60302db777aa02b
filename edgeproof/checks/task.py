"""Gate 5: on the user's own rows, the artifact is right about as often as the original.

Free-running text parts from the original's by chance, so scores are compared, row by row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Final

from edgeproof.checks.matching import choose_scoring, matches
from edgeproof.records.base import fingerprint
from edgeproof.records.evidence import Evidence, Measurement
from edgeproof.records.task import Answers, Pair, Scoring, Task

GATE: Final = "task"
Z_95 = 1.96
SHOWN = 100


@dataclass(frozen=True)
class Paired:
    """Two models' answers to the same rows. Where a row has no right answer, the first's is."""

    scoring: Scoring
    pairs: tuple[Pair, ...]
    asked: str

    @classmethod
    def of(cls, first: Answers, second: Answers, scoring: Scoring | None) -> "Paired":
        before = {row.index: row for row in first.rows}
        both = [(before[row.index], row) for row in second.rows]
        rights = [a.answer if a.expected is None else a.expected for a, _ in both]
        chosen = scoring or choose_scoring(rights)
        pairs = (
            Pair(
                line=a.line,
                prompt=a.prompt,
                expected=a.expected,
                answers=(a.answer, b.answer),
                # Each model's template spells a tool call in its own way.
                right=(
                    matches(chosen, right, a.answer),
                    matches(chosen, b.expected or right, b.answer),
                ),
                same=matches("json" if chosen == "json" else "exact", a.answer, b.answer),
            )
            for (a, b), right in zip(both, rights, strict=True)
        )
        return cls(chosen, tuple(pairs), second.asked)

    def score(self, which: int) -> float:
        return fmean(pair.right[which] for pair in self.pairs)

    @property
    def agreement(self) -> float:
        return fmean(pair.same for pair in self.pairs)

    @property
    def drop(self) -> float:
        return (self._count(True, False) - self._count(False, True)) / len(self.pairs)

    @property
    def error(self) -> float:
        """The drop's standard error. Half a row is added to each case, so that it is never 0."""
        lost, gained, rows = self._count(True, False), self._count(False, True), len(self.pairs) + 2
        return math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / rows) / rows

    def task(self, file: str) -> Task:
        digest = fingerprint(self.asked, [each.expected or each.answers[0] for each in self.pairs])
        return Task(file=file, digest=digest, scoring=self.scoring, rows=len(self.pairs))

    @property
    def _interval(self) -> str:
        return f"{self.drop:.3f} ± {Z_95 * self.error:.3f} (95%)"

    def _count(self, *right: bool) -> int:
        return sum(pair.right == right for pair in self.pairs)

    def shown(self) -> tuple[Pair, ...]:
        """For a report: the rows that changed, those that were lost first, and a few others."""
        changed = [pair for pair in self.pairs if not pair.same]
        changed.sort(key=lambda pair: pair.right[1] - pair.right[0])
        return (*changed[:SHOWN], *[pair for pair in self.pairs if pair.same][:3])

    def evidence(self) -> Evidence:
        lost, gained = self._count(True, False), self._count(False, True)
        detail = (
            f"{self.scoring} scoring on {len(self.pairs)} rows: {lost} lost and {gained} gained, "
            f"a drop of {self._interval}"
        )
        measured = (
            Measurement(
                gate=GATE,
                name="drop in task score",
                value=self.drop,
                limit="max_task_drop",
                detail=detail,
            ),
            Measurement(gate=GATE, name="task score", value=self.score(1), limit="min_task_score"),
        )
        metrics = {
            "task_score": self.score(1),
            "task_score_original": self.score(0),
            "task_agreement": self.agreement,
            "task_drop_error": self.error,
            "task_rows": len(self.pairs),
        }
        return Evidence(measurements=measured, metrics=dict(metrics))

    def warnings(self, allowed_drop: float) -> Sequence[str]:
        if not self.score(0):
            return [
                f"The original gets no row of the task right under {self.scoring} scoring, so no "
                "drop can show. Check the rows' system prompt and tools, or set another scoring."
            ]
        if abs(self.drop - allowed_drop) < Z_95 * self.error:
            return [
                f"{len(self.pairs)} rows are too few to tell whether the task score drops by more "
                f"than {allowed_drop:g}: the drop is {self._interval}."
            ]
        return []
