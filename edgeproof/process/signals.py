"""Whose fault it is when a process dies of a signal."""

import signal

from edgeproof.errors import EdgeproofError

FAULTS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGTRAP}
"""What native code raises on a file that it cannot run. Any other signal comes from the machine."""


def check_not_killed(name: str, status: int) -> None:
    """Raise an error, which no stage keeps, if an exit status says nothing about the artifact."""
    if status < 0 and -status not in FAULTS:
        raise EdgeproofError(
            f"{name} was killed ({signal.Signals(-status).name}), maybe for lack of memory. "
            "Free some, or lower `parallel`, and run again."
        )
