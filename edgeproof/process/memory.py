"""Measure a process's peak memory."""

import re
import resource
import sys
from pathlib import Path

WIDEN_UP_TO_BYTES = 2.5e9
"""A model whose fp32 weights fit in this is widened once to generate; others, layer by layer."""


def peak_mb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def own_peak_mb() -> float:
    """Linux's rusage starts from the parent's peak after an exec, so /proc is read there."""
    if sys.platform != "linux":
        return peak_mb(resource.getrusage(resource.RUSAGE_SELF))
    kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kib) * 1024 / 1e6
