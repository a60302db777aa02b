"""Put the original on a GPU, if there is one that it fits."""

import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from edgeproof.errors import InputError

WORKING_BYTES = 4e9
"""Beside the weights: Hessians, logits, and the calibration text's activations."""
FULL = re.compile(r"(CUDA error:|MPS backend) out of memory|STATUS_ALLOC_FAILED")
"""How a GPU's own libraries say it."""


def check_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if kind in ("auto", "cpu"):
        return
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.mps.is_available())
    if int(index or 0) >= count:
        found = f"finds {count} of that kind, numbered from 0" if count else "finds none"
        raise InputError(f"device: {name} was asked for, and torch {found}. Use auto or cpu.")


def choose_device(name: str, model_bytes: int) -> str:
    if name != "auto":
        return name
    try:
        free = [torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    except RuntimeError:  # A GPU whose driver torch cannot start.
        return "cpu"
    fits = free and max(free) >= model_bytes + WORKING_BYTES
    return f"cuda:{free.index(max(free))}" if fits else "cpu"


@contextmanager
def on_device(model: torch.nn.Module, name: str) -> Iterator[None]:
    """Move the model, and make new tensors beside it."""
    device = choose_device(name, sum(weight.nbytes for weight in model.parameters()))
    model.to(device)
    with nullcontext() if device == "cpu" else torch.device(device):
        yield


def keep_fp32() -> None:
    """CUDA would round a convolution's inputs to TF32, and in some images a product's too."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    torch.backends.cudnn.allow_tf32 = False


def or_on_cpu(work: Callable[[str], None], name: str) -> None:
    """Call `work` with the device's name. If `auto`'s GPU runs out of memory, again with cpu."""
    try:
        return work(name)
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or FULL.search(str(error))):
            raise
    if name != "auto":
        raise InputError(f"device: {name} ran out of memory. Use cpu.")
    gc.collect()  # Only here has the error let go of the tensors.
    torch.cuda.empty_cache()
    return work("cpu")
