"""The failures that are reported to users as a message, without a traceback."""


class EdgeproofError(Exception):
    """Something went wrong, and the message says what to do about it."""


class InputError(EdgeproofError):
    """A model, file or argument was refused."""


class PublishError(EdgeproofError):
    """A target did not take a release. What it held before is unchanged."""


class RunnerError(EdgeproofError):
    """A runtime could not load an artifact, or rejected a step."""

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position
