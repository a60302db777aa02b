"""Refuse a task on which a broken file would pass, since the original does no better."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from edgeproof.checks.scorer import Scorer
from edgeproof.config.gates import Gates
from edgeproof.errors import InputError
from edgeproof.records.task import Answered, Said

NEAR_ZERO = 0.05
NONSENSE = Said(text="of the the , qz", content="of the the , qz")


def check_task_can_tell(rows: Sequence[Answered], scorer: Scorer, gates: Gates, file: str) -> None:
    """`rows` are the original's. Two broken files are tried: one mute, one that repeats itself."""
    rows = [row for row in rows if scorer.can_score(row)]
    if not rows:
        return
    scores = scorer.scores(rows)
    original = fmean(scores)
    cause = _cause(rows, scores, writes_text=not scorer.measure)
    least = gates.min_task_score or 0
    allowed = gates.max_task_drop or 0
    if allowed == 1:  # The limit is turned off.
        allowed = 0
    fault = (
        f"task: {file} cannot tell a good file from a broken one. The original scores "
        f"{original:.1%} under {scorer.name} scoring"
    )
    if not least and original <= max(allowed, NEAR_ZERO):
        raise InputError(f"{fault}, so nothing can drop. {cause}")
    repeated = _commonest_answer(rows)
    baseline = fmean(scorer.scores([row.but(answer=repeated) for row in rows]))
    if baseline >= least and round(original - baseline, 9) <= allowed:
        raise InputError(
            f"{fault}, and a file that always answers {_quoted(repeated.text)} would pass with "
            f"{baseline:.1%}. Add rows with other answers, or score more strictly. "
            f"{cause}".strip()
        )


def _commonest_answer(rows: Sequence[Answered]) -> Said:
    """The right answer that most rows have, or nonsense if no row has another."""
    rights = [row.expected for row in rows if row.expected]
    counts = Counter(right.text for right in rights)
    if len(counts) < 2:
        return NONSENSE
    return max(rights, key=lambda right: counts[right.text])


def _cause(rows: Sequence[Answered], scores: Sequence[float], writes_text: bool) -> str:
    """Why the original loses rows, and what to do. Empty if it loses none."""
    missed = [row for row, score in zip(rows, scores, strict=True) if score < 1]
    if not missed:
        return ""
    finished = [row for row in missed if not row.answer.cut_off]
    row = (finished or missed)[0]
    example = f"At line {row.line} it answers {_quoted(row.answer.text)}"
    if row.expected:
        example += f", and the right answer is {_quoted(row.expected.text)}"
    if not writes_text:
        return f"{example}. Check that this is the fine-tuned model, and that these are its rows."
    cut_off = len(missed) - len(finished)
    if 2 * cut_off > len(missed):
        return (
            f"{cut_off} of its {len(rows)} answers were cut off, which counts as none. {example}. "
            "Check that this is the fine-tuned model. If it thinks, set a longer context, or "
            "enable_thinking: false in chat_template_kwargs."
        )
    return (
        f"{example}. Check that this is the fine-tuned model, and that the rows have its "
        "training's system prompt, tools and spelling of answers. For free text, set scoring to "
        "chrf; for a fact within a sentence, to contains; or give your own function."
    )


def _quoted(text: str) -> str:
    words = " ".join(text.split())
    return repr(words if len(words) <= 80 else f"{words[:79]}…")
