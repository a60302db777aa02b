"""Play a conversation as React Native's chat session does, going back after every answer.

It feeds the user's message, generates, returns to the end of that message, and feeds the answer as
the template renders it. With tools it returns several times; after an error, to the turn's start.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Final

import torch
from torch import Tensor

from edgeproof.checks.reference import Probes
from edgeproof.checks.runner import OwnsCache, Runner
from edgeproof.errors import RunnerError
from edgeproof.records.evidence import Measurement, confirm, not_applicable

GATE: Final = "generation"
NAME = "largest logit change after going back in a conversation"
ANSWER = 16


def check_turns(runner: Runner, probes: Probes) -> Measurement:
    if not isinstance(runner, OwnsCache):
        return not_applicable(GATE, NAME, "the app holds the cache, not the file")
    if runner.ring:
        return _refuses(runner, runner.ring, probes)
    straight, played = (dict(_play(runner, probes, detours)) for detours in (False, True))
    changes = torch.stack([(played[at] - straight[at]).abs().max() for at in straight])
    return Measurement(
        gate=GATE,
        name=NAME,
        value=float(changes.max()),
        limit="max_state_difference",
        position=list(straight)[int((changes != 0).int().argmax())],
    )


def _play(runner: OwnsCache, probes: Probes, detours: bool) -> Iterator[tuple[int, Tensor]]:
    """The logits after each step that stays in the conversation."""
    # Answers come early, across the window's edge, and past it.
    edge = min(max(probes.window or 0, 4 * ANSWER), probes.context - 2 * ANSWER)
    ends = (0, ANSWER + 9, edge + ANSWER // 2, min(edge + 4 * ANSWER, probes.context))
    runner.reset()
    for turn, (start, end) in enumerate(pairwise(ends)):
        asked = end - ANSWER
        if detours and turn == 2:
            _generate(runner, probes.long[start:asked][::-1])
            runner.go_back(start)
        yield asked - 1, runner.feed(probes.long[start:asked])[-1]
        for _ in range(1 + turn % 2 if detours else 0):
            _generate(runner, probes.long[:3])
            runner.go_back(asked)
        yield end - 2, runner.feed(probes.long[asked : end - 1])[-1]
        yield end - 1, runner.feed(probes.long[end - 1 : end])[-1]


def _generate(runner: Runner, header: list[int]) -> None:
    fed = header
    for _ in range(ANSWER - 2):
        fed = [int(runner.feed(fed)[-1].argmax())]


def _refuses(runner: OwnsCache, ring: int, probes: Probes) -> Measurement:
    runner.reset()
    runner.feed(probes.long[: ring + 1])
    runner.go_back(ring - 1)
    refused = False
    try:
        runner.feed(probes.long[:1])
    except RunnerError:
        refused = True
    fault = "it answered without the keys that its ring has lost"
    return confirm(
        GATE, "its ring refuses to go back once it has wrapped", refused, fault, ring - 1
    )
