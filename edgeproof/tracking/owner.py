"""Which process a run belongs to, so that another can tell when it has died."""

import socket
from pathlib import Path

import psutil

from edgeproof.records.base import fingerprint


def this_host() -> str:
    """Containers can share a host name and not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return fingerprint(socket.gethostname(), namespace.exists() and namespace.stat().st_ino)


def this_process() -> str:
    process = psutil.Process()
    return f"{process.pid} {_age_of_host_at_start(process):.1f}"


def is_alive(owner: str) -> bool:
    pid, started = owner.split()
    try:
        process = psutil.Process(int(pid))
        same = abs(_age_of_host_at_start(process) - float(started)) < 3
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _age_of_host_at_start(process: psutil.Process) -> float:
    """Tells a reused pid apart and, unlike the time of day, does not move when the clock is set."""
    return float(process.create_time() - psutil.boot_time())
