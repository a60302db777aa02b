"""Generate from any Runner."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from edgeproof.checks.runner import Runner


def greedy_tokens(runner: Runner, prompt: Sequence[int], stops: Collection[int]) -> Iterator[int]:
    """A new conversation's answer, up to a stop token or the end of the context."""
    runner.reset()
    fed = list(prompt)
    for _ in range(runner.context - len(prompt)):
        fed = [int(runner.feed(fed)[-1].cpu().numpy().argmax())]
        if fed[0] in stops:
            return
        yield fed[0]


def greedy(runner: Runner, prompt: Sequence[int], stops: Collection[int], most: int) -> list[int]:
    return list(islice(greedy_tokens(runner, prompt, stops), most))
