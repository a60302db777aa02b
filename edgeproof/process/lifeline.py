"""Run a module until standard input closes, as it does when the parent dies.

Its arguments are the seconds of grace, the module, and that module's own.
"""

import os
import runpy
import signal
import sys
import threading
import time


def _follow_parent(pipe: int, grace_seconds: float) -> None:
    """When the pipe closes, ask this process to stop, and then kill its whole group."""
    os.read(pipe, 1)
    if grace_seconds:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_seconds)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _, grace, *sys.argv = sys.argv
    threading.Thread(target=_follow_parent, args=(os.dup(0), float(grace)), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
