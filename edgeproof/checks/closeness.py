"""The parity gate's figures on more text: longer probes, probes kept apart, or a task's rows."""

import heapq
from collections.abc import Sequence

from transformers import PreTrainedModel

from edgeproof.checkpoint.lead import choose_lead
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import Score, summary
from edgeproof.checks.parity import closeness
from edgeproof.checks.probes import Round
from edgeproof.checks.reference import passages_of
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere, expected_for, score, stepwise
from edgeproof.data.questions import Question
from edgeproof.data.sampling import spread_rank
from edgeproof.process.count import counted
from edgeproof.records.evidence import ON_TASK_ROWS, Evidence
from edgeproof.records.task import Answers

TASK_ROWS = 128
TASK_TOKENS = 3000
"""The most rows, and the most tokens of their answers, that are compared."""


def score_rounds(
    runner: Runner, model: PreTrainedModel, tokenizer: Tokenizer, rounds: list[Round], context: int
) -> dict[str, list[Score]]:
    """Every position of every passage, by its kind."""
    lead = choose_lead(model, tokenizer)
    by_kind: dict[str, list[Score]] = {}
    for texts in counted(rounds):
        passages, starts = passages_of(texts, tokenizer, lead, context)
        for kind, tokens in passages.items():
            scores = score(everywhere(runner, tokens), expected_for(model, tokens), tokens)
            by_kind.setdefault(kind, []).extend(scores[starts[kind] :])
    return by_kind


def on_probes_kept_apart(by_kind: dict[str, list[Score]]) -> Evidence:
    scores = [each for kind in by_kind.values() for each in kind]
    return _named(scores, " on probes kept apart", "apart")


def on_task_rows(
    runner: Runner,
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    original: Answers,
) -> Evidence:
    """At each token of the original's own answers, and where each of those stops."""
    said = {row.index: row.answer.text for row in original.rows}
    scores: list[Score] = []
    chosen = heapq.nsmallest(TASK_ROWS, questions, key=lambda each: spread_rank(each.index))
    for asked in counted(chosen):
        answer = tokenizer.encode(said[asked.index])[: TASK_TOKENS - len(scores)]
        tokens = (asked.prompt + answer)[: runner.context]
        steps = stepwise(runner, tokens, range(len(asked.prompt) - 1, len(tokens)))
        scores += score(steps, expected_for(model, tokens), tokens)
        if len(scores) >= TASK_TOKENS:
            break
    return _named(scores, ON_TASK_ROWS, "task")


def _named(scores: list[Score], where: str, suffix: str) -> Evidence:
    """Checks whose names end in `where`, and figures with that suffix."""
    figures = summary(scores)
    return Evidence(
        measurements=closeness(scores, where),
        metrics={
            f"kl_{suffix}": figures["kl"],
            f"kl_{suffix}_error": figures["kl_error"],
            f"top1_{suffix}": figures["top1"],
        },
    )
