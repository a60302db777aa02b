"""Kill processes, and tell whose fault it is when one dies."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from edgeproof.errors import Crash, EdgeproofError

FAULTS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGTRAP}
"""What native code raises on a file that it cannot run. Any other signal comes from the machine."""


def death(name: str, status: int, peak_mb: float, log: Path) -> EdgeproofError:
    """Why a stage ended without an answer."""
    if -status in FAULTS:
        last = log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
        return Crash(f"{name} crashed with {signal.Signals(-status).name}: {last}")
    if status < 0:
        return _killed(name, status, f" at {peak_mb:.0f} MB")
    return EdgeproofError(f"{name} exited early, with status {status}. The log is {log}")


def check_not_killed(name: str, status: int) -> None:
    """Raise an error, which no stage keeps, if an exit status says nothing about the artifact."""
    if status < 0 and -status not in FAULTS:
        raise _killed(name, status)


def _killed(name: str, status: int, when: str = "") -> EdgeproofError:
    cause = signal.Signals(-status).name if -status in set(signal.Signals) else -status
    advice = ", maybe for lack of memory. Free some, or lower `parallel`, and run again"
    memory = -status in (signal.SIGKILL, signal.SIGTERM)
    return EdgeproofError(f"{name} was killed ({cause}){when}{advice if memory else ''}.")


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, whatever their process groups and sessions."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        try:
            process.suspend()  # So that it starts no more.
            for child in process.children():
                kill_tree(child.pid)
        finally:
            process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # Orphans, if it led a group.
