"""Run stages in the test's own process, which has imported and warmed up all that they need.

A test asks for this with the mark `in_process`. What it has patched then reaches its stages, so it
must not let them cache a fault, and a runtime that aborts takes the whole worker with it. A test in
such a file gets real children back with the mark `in_children`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from time import monotonic

import pytest

from edgeproof.formats.executorch.running import native_tokenizer, stock_runner
from edgeproof.process.memory import own_peak_mb
from edgeproof.stages import compute
from edgeproof.stages.execute import CHILDREN
from edgeproof.workspace import Usage

WITH_TORCH = multiprocessing.get_context("forkserver")
WITH_TORCH.set_forkserver_preload(["torch", native_tokenizer.__name__, stock_runner.__name__])


def perform(name, argument, folder, log, minutes, on_count=None):
    started = monotonic()
    compute.perform(argument.model_dump_json(), folder)
    return Usage(seconds=round(monotonic() - started, 2), peak_mb=round(own_peak_mb()))


def call_in_a_fork(name, function, *arguments, cause=None):
    """ExecuTorch's runner and tokenizer print or abort, so they still need a process each."""
    with ProcessPoolExecutor(1, WITH_TORCH) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def stages_in_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CHILDREN, "call", perform)
        patch.setattr(CHILDREN, "warm_up", lambda: None)
        patch.setattr(stock_runner, "call", call_in_a_fork)
        patch.setattr(native_tokenizer, "call", call_in_a_fork)
        yield
