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


class PublishError(EdgeproofError):
    """A target did not take a release. What it held before is unchanged."""


class Crash(EdgeproofError):
    """Native code aborted or faulted."""


class RunnerError(EdgeproofError):
    """A runtime could not load an artifact, or rejected a step."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position
