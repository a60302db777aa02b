"""KL on the user's own text, and on the tokens of its answers alone."""

from transformers import PreTrainedModel

from edgeproof.checkpoint.lead import choose_lead, first_scored
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import Score, mean_kl, summary
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere, expected_for, score, stepwise
from edgeproof.config.rows import RowFile
from edgeproof.data.windows import answered_chats, evaluation_windows
from edgeproof.process.count import counted
from edgeproof.records.evidence import Evidence, Measurement

TOKENS = 8192
ANSWER_TOKENS = 2048


def score_texts(runner: Runner, model: PreTrainedModel, windows: list[list[int]]) -> list[Score]:
    """Every position of every window. `divergence.summary` turns the scores into figures."""
    return [
        each
        for tokens in windows
        for each in score(everywhere(runner, tokens), expected_for(model, tokens), tokens)
    ]


def check_evaluation(
    runner: Runner,
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    file: RowFile,
    calibration: RowFile | None,
) -> Evidence:
    """A fine-tune was never trained to predict its prompts, so the gate is on any answers."""
    lead = choose_lead(model, tokenizer)
    windows = evaluation_windows(file, tokenizer, TOKENS, runner.context, calibration, lead)
    if not windows:
        return Evidence()
    scores = []
    for window in counted(windows):
        is_led = window[: len(lead.tokens)] == lead.tokens[: len(window)]
        start = first_scored(lead.tokens) if is_led else 0
        scores += score_texts(runner, model, [window])[start:]
    figures = summary(scores)
    metrics = {f"{name}_evaluation": figures[name] for name in ("kl", "top1", "perplexity_ratio")}
    answers = []
    for tokens, start in answered_chats(
        file, tokenizer, ANSWER_TOKENS, runner.context, calibration
    ):
        steps = stepwise(runner, tokens, range(start - 1, len(tokens) - 1))
        answers += score(steps, expected_for(model, tokens), tokens)
    if answers:
        metrics["kl_answers"] = mean_kl(answers)
    gated = Measurement(
        gate="parity",
        name=f"KL on the evaluation {'answers' if answers else 'text'}",
        value=metrics["kl_answers" if answers else "kl_evaluation"],
        limit="max_evaluation_kl",
    )
    return Evidence(measurements=(gated,), metrics=dict(metrics))
