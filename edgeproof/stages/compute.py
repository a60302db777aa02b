"""The child process that runs one stage."""

import os
import shutil
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# Loaded before the fork, since every model's own module starts by importing what this one does.
from transformers.models.llama import modeling_llama  # noqa: F401

from edgeproof.checkpoint.device import check_device, keep_fp32, or_on_cpu
from edgeproof.errors import UnmetLimit
from edgeproof.kinds import KINDS
from edgeproof.process.count import counting_into
from edgeproof.stages.limits import with_command
from edgeproof.stages.records import StageInput
from edgeproof.stages.table import STAGES

FUNCTIONS = {name: resolve_name(stage.path(False)) for name, stage in STAGES.items()}
FOR_ENCODERS = {name: resolve_name(stage.path(True)) for name, stage in STAGES.items()}
for _kind in KINDS.values():  # These too are loaded once, and not in each child.
    for _function in (_kind.load, *_kind.functions.values()):
        resolve_name(_function)
get_checkpoint_conversion_mapping("llama")  # The first call compiles a thousand patterns.


def perform(argument: str, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    given = StageInput.model_validate_json(argument)
    check_device(given.plan.job.device)
    # Idle threads spin, so jobs that each took every core would slow each other many times over.
    threads = max(1, torch.get_num_threads() // given.sharers)
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    keep_fp32()
    try:
        or_on_cpu(partial(_run, given, folder), given.plan.job.device)
    except UnmetLimit as unmet:
        raise with_command(given.plan, unmet) from None


def _run(given: StageInput, folder: Path, device: str) -> None:
    plan = given.plan
    if device != plan.job.device:  # A first try has left its files.
        shutil.rmtree(folder)
        folder.mkdir()
        given = given.but(plan=plan.but(job=plan.job.but(device=device)))
    with torch.no_grad(), counting_into(folder):
        (FOR_ENCODERS if plan.encoding else FUNCTIONS)[given.stage](given, folder)
