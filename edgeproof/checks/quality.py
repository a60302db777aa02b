"""KL and perplexity on any text: the user's evaluation file, or a benchmark's."""

from typing import Any

from edgeproof.checks.divergence import Score
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere, expected_for, score


def score_texts(runner: Runner, model: Any, windows: list[list[int]]) -> list[Score]:
    """Every position of every window. `divergence.summary` turns the scores into figures."""
    return [
        each
        for tokens in windows
        for each in score(everywhere(runner, tokens), expected_for(model, tokens), tokens)
    ]
