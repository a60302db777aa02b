"""Feed a text to a Runner in chosen steps, and compare its logits with the original's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from torch import Tensor
from transformers import PreTrainedModel

from edgeproof.checks.divergence import Score, compare
from edgeproof.checks.original import final_states, logits_of
from edgeproof.checks.runner import Runner

BLOCK = 64
"""Positions compared at once. 2048 positions of a 262,144-token vocabulary would be 2 GB."""

Logits = Iterator[tuple[int, Tensor]]
Expected = Callable[[Sequence[int]], Tensor]


def stepwise(runner: Runner, tokens: Sequence[int], ends: Iterable[int]) -> Logits:
    """A new conversation, in steps that end at each of these positions."""
    runner.reset()
    start = 0
    for end in sorted(set(ends)):
        yield end, runner.feed(tokens[start : end + 1])[-1]
        start = end + 1


def everywhere(runner: Runner, tokens: Sequence[int]) -> Logits:
    """A new conversation, with logits at every position, in as few steps as the runtime allows."""
    runner.reset()
    step = BLOCK if runner.keeps_all else 1
    for start in range(0, len(tokens), step):
        fed = tokens[start : start + step]
        yield from enumerate(runner.feed(fed, keep=len(fed)), start)


def score(logits: Logits, expected: Expected, tokens: Sequence[int]) -> list[Score]:
    scores = []
    while block := dict(islice(logits, BLOCK)):
        for (position, actual), original in zip(block.items(), expected(list(block)), strict=True):
            following = tokens[position + 1] if position + 1 < len(tokens) else None
            scores.append(compare(original, actual, position, following))
    return scores


def expected_for(model: PreTrainedModel, tokens: Sequence[int]) -> Expected:
    states = final_states(model, tokens)
    return lambda positions: logits_of(model, states[list(positions)])
