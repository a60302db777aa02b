"""On the user's own rows, the artifact is right about as often as the original.

Free-running text parts from the original's by chance, so scores are compared, row by row. Rows with
no right answer have no score, and measure only agreement with the original.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Final

from edgeproof.checks.scorer import Scorer
from edgeproof.config.scoring import Function
from edgeproof.records.base import fingerprint
from edgeproof.records.evidence import Evidence, Measurement
from edgeproof.records.task import Answered, Answers, BuiltInScoring, Pair, Scoring, Task

GATE: Final = "task"
Z_95 = 1.96
SHOWN = 100
SHOWN_UNCHANGED = 3
RULES = 2
"""Of the built-in scorings. Scores that were given under other rules cannot be compared."""


@dataclass(frozen=True)
class Paired:
    """Two models' answers to the same rows."""

    scoring: Scoring
    pairs: tuple[Pair, ...]
    digest: str

    @classmethod
    def of(
        cls, first: Answers, second: Answers, scoring: BuiltInScoring | Function | None
    ) -> "Paired":
        """On the rows that the second answered, all of which the first did too."""
        scorer = Scorer(scoring, second.measure)
        asked = {row.index for row in second.rows}
        first_rows = [row for row in first.rows if row.index in asked]
        first_scores = _scores(scorer, first_rows)
        second_scores = _scores(scorer, second.rows)
        pairs = []
        for before, after in zip(first_rows, second.rows, strict=True):
            pair = Pair(
                line=before.line,
                prompt=before.prompt,
                expected=before.expected.text if before.expected else None,
                answers=(before.answer.text, after.answer.text),
                cut_off=(before.answer.cut_off, after.answer.cut_off),
                same=scorer.agree(before.answer, after.answer),
            )
            if before.index in first_scores and after.index in second_scores:
                scores = (first_scores[before.index], second_scores[after.index])
                pair = pair.but(scores=scores)
            pairs.append(pair)
        rights = [pair.expected for pair in pairs]
        return cls(scorer.name, tuple(pairs), fingerprint(RULES, second.asked, rights, scorer.code))

    @property
    def scores(self) -> list[tuple[float, float]]:
        """Both models' on each row that has any. Empty where only agreement is measured."""
        return [pair.scores for pair in self.pairs if pair.scores]

    def score(self, which: int) -> float:
        """The mean of the first model (0) or the second (1). Some row must have scores."""
        return fmean(scores[which] for scores in self.scores)

    @property
    def agreement(self) -> float:
        return fmean(pair.same for pair in self.pairs)

    @property
    def drop(self) -> float:
        return fmean(self._losses)

    @property
    def error(self) -> float:
        """The drop's standard error."""
        return _standard_error(self._losses)

    @property
    def _losses(self) -> list[float]:
        return [first - second for first, second in self.scores]

    @property
    def _changes(self) -> list[float]:
        """For each row with no right answer, 1 if the two answers differ and else 0."""
        return [float(not pair.same) for pair in self.pairs if not pair.scores]

    def task(self, file: str) -> Task:
        return Task(
            file=file,
            digest=self.digest,
            scoring=self.scoring,
            rows=len(self.scores or self.pairs),
            measures="score" if self.scores else "agreement",
        )

    def shown(self) -> tuple[Pair, ...]:
        """For a report: the rows that changed, worst first, those that both miss, and some more."""
        wrong = [pair for pair in self.pairs if pair.both_wrong]
        others = [pair for pair in self.pairs if not pair.both_wrong]
        changed = [pair for pair in others if not pair.same]
        changed.sort(key=lambda pair: pair.scores[1] - pair.scores[0] if pair.scores else 0)
        unchanged = [pair for pair in others if pair.same]
        return (*changed[:SHOWN], *wrong[:SHOWN], *unchanged[:SHOWN_UNCHANGED])

    def evidence(self) -> Evidence:
        metrics = {
            "task_agreement": self.agreement,
            "task_rows": len(self.scores or self.pairs),
            "task_cut_off": sum(pair.cut_off[1] for pair in self.pairs),
        }
        evidence = Evidence(metrics=dict(metrics))
        if self.scores:
            evidence += self._score_evidence()
        if self._changes:
            changed = Measurement(
                gate=GATE,
                name="disagreement with the original",
                value=fmean(self._changes),
                limit="max_task_drop",
                detail=f"{sum(self._changes):.0f} of {len(self._changes)} rows with no right "
                "answer are answered otherwise",
            )
            evidence += Evidence(measurements=(changed,))
        return evidence

    def _score_evidence(self) -> Evidence:
        lost = sum(loss > 0 for loss in self._losses)
        gained = sum(loss < 0 for loss in self._losses)
        drop = Measurement(
            gate=GATE,
            name="drop in task score",
            value=self.drop,
            limit="max_task_drop",
            detail=f"{self.scoring} scoring on {len(self.scores)} rows: {lost} lost and {gained} "
            f"gained, a drop of {_interval(self._losses)}",
        )
        score = Measurement(
            gate=GATE, name="task score", value=self.score(1), limit="min_task_score"
        )
        metrics = {
            "task_score": self.score(1),
            "task_score_original": self.score(0),
            "task_drop_error": self.error,
        }
        return Evidence(measurements=(drop, score), metrics=dict(metrics))

    def warnings(self, allowed_drop: float) -> Sequence[str]:
        warnings = []
        if self.scores and self._changes:
            warnings.append(
                f"{len(self._changes)} of the task's {len(self.pairs)} rows have no right answer. "
                "They are left out of its score, and measure agreement with the original."
            )
        losses = self._losses or self._changes
        if abs(fmean(losses) - allowed_drop) < Z_95 * _standard_error(losses):
            figure = "the task score" if self.scores else "agreement"
            warnings.append(
                f"{len(losses)} rows are too few to tell whether {figure} drops by more than "
                f"{allowed_drop:g}: the drop is {_interval(losses)}."
            )
        return warnings


def _scores(scorer: Scorer, rows: Sequence[Answered]) -> dict[int, float]:
    """By the row's index, for those that can be scored."""
    scored = [row for row in rows if scorer.can_score(row)]
    return dict(zip((row.index for row in scored), scorer.scores(scored), strict=True))


def _standard_error(losses: Sequence[float]) -> float:
    """Of their mean. Half a row is added to each of the four outcomes, so that it is never 0."""
    rows = len(losses) + 2
    squares = sum(loss**2 for loss in losses) + 1
    return math.sqrt(squares - sum(losses) ** 2 / rows) / rows


def _interval(losses: Sequence[float]) -> str:
    return f"{fmean(losses):.3f} ± {Z_95 * _standard_error(losses):.3f} (95%)"
