"""The failures that are reported to users as a message, without a traceback."""

import errno
import os


def describe(error: BaseException) -> str:
    """Any error as a message. Native libraries report a full disk only in their text."""
    if isinstance(error, EdgeproofError):
        return str(error)
    if os.strerror(errno.ENOSPC) in str(error):
        return "The disk is full. Free some space, with `edgeproof gc` if need be, and run again."
    return f"{type(error).__name__}: {error}"


class EdgeproofError(Exception):
    """Something went wrong, and the message says what to do about it."""


class InputError(EdgeproofError):
    """A model, file or argument was refused."""


class UnmetLimit(InputError):
    """A recipe's limit cannot be met. The message leads up to the command that has `changes`."""

    def __init__(
        self, message: str, changes: dict[str, object], at_fewest_bits: bool = False
    ) -> None:
        super().__init__(message)
        self.changes = changes
        """The keys of the recipe with which it is met."""
        self.at_fewest_bits = at_fewest_bits
        """Whether most layers then have the fewest bits that the format has."""


class PublishError(EdgeproofError):
    """A target did not take a release. What it held before is unchanged."""


class Crash(EdgeproofError):
    """Native code aborted or faulted."""


class RunnerError(EdgeproofError):
    """A runtime could not load an artifact, or rejected a step."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position
