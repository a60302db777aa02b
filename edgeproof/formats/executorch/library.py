"""ExecuTorch as a phone has it. Whatever of its wheel is not public is named here alone."""

from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

PHONE_SETTINGS = {"weight_cache_enabled": True, "workspace_sharing_mode": 2}
"""What the Android and Apple builds give XNNPACK. The wheel leaves the cache off."""
PROGRAM_SCHEMA = "exir/_serialize/program.fbs"
XNNPACK_SCHEMA = "backends/xnnpack/serialization/schema.fbs"
FLATC = "data/bin/flatc"


def packaged(name: str) -> Path:
    return Path(str(files("executorch") / "data")).parent / name


@cache
def load_runtime() -> Any:
    """With the quantised and LLM kernels registered."""
    import torch
    from executorch.runtime import Runtime

    import_module("executorch.kernels.quantized")
    # The LLM kernels' own module imports all of torch's compiler, for seconds in each check.
    torch.ops.load_library(next(packaged("extension/llm/custom_ops").glob("*_aot_lib.*")))
    # The runtime takes every core unless told. Follow torch, which follows OMP_NUM_THREADS.
    bindings = import_module("executorch.extension.pybindings.portable_lib")
    if bindings._threadpool_get_thread_count() != torch.get_num_threads():
        bindings._unsafe_reset_threadpool(torch.get_num_threads())
    runtime = Runtime.get()
    runtime.backend_registry.set_option("XnnpackBackend", PHONE_SETTINGS)
    return runtime
