"""The one thing that checks know about a runtime."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor


class Runner(Protocol):
    context: int
    stop_ids: list[int]
    """The tokens at which the artifact's own runtime would stop."""
    keeps_all: bool
    """Whether one step can return the logits of several positions."""

    def reset(self) -> None:
        """Start a new conversation at position 0, as an app would, without loading again."""

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        """Append tokens. Returns the last `keep` positions' fp32 logits, or raises RunnerError."""


@runtime_checkable
class OwnsCache(Runner, Protocol):
    """The cache is inside the file, and a caller goes back by giving an earlier position."""

    ring: int | None
    """How many positions it holds, if it declares that it cannot go back once they are full."""

    def go_back(self, position: int) -> None:
        """Let the next tokens take the place of everything from this position on."""
