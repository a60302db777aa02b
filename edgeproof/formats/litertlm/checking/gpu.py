"""The GPU backend computes in fp16 unless the file asks for fp32. The CPU hides what that does."""

import ctypes
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from edgeproof.checks.divergence import kl_between
from edgeproof.checks.probes import passage
from edgeproof.checks.runner import Runner
from edgeproof.errors import RunnerError
from edgeproof.formats.interface import Subject
from edgeproof.formats.litertlm.container import ACTIVATION_TYPE, Container
from edgeproof.formats.litertlm.running.adapter import DRIVER, GPU, LOADER, find_adapter
from edgeproof.formats.litertlm.running.runner import EngineRunner
from edgeproof.formats.ranges import input_peaks, probe_texts
from edgeproof.process.subprocesses import call
from edgeproof.quantize.overflow import FP16_MAX
from edgeproof.records.evidence import Measurement, confirm, not_applicable, not_run

HEADROOM = "fp16 headroom on a GPU"
KL = f"{GPU.name}: KL from the CPU's logits, on a software adapter"
PROMPT_TOKENS = 24
DECODED_TOKENS = 8


def check_headroom(subject: Subject) -> Measurement:
    """Measured on the original, where a norm's input is the residual stream."""
    model = subject.model
    leaves = {name: each for name, each in model.named_modules() if not list(each.children())}
    peaks = input_peaks(model, leaves, probe_texts(subject.tokenizer))
    worst = max(peaks, key=peaks.__getitem__)
    detail = f"the input of {worst} reaches {peaks[worst]:,.0f}; fp16's range ends at 65,504"
    if Container(subject.file).decoder().labels.get(ACTIVATION_TYPE) == "fp32":
        return not_applicable("runtime", HEADROOM, f"it asks for fp32, and {detail}")
    value = FP16_MAX / max(peaks[worst], 1)
    return Measurement(
        gate="runtime", name=HEADROOM, value=value, limit="min_fp16_headroom", detail=detail
    )


def check_on_adapter(subject: Subject, cpu: Runner) -> Measurement:
    adapter = find_adapter()
    if not adapter:
        return not_run("runtime", KL, f"{GPU.title} is not installed")
    tokens = subject.tokenizer.opening(passage("prose"))[: PROMPT_TOKENS + DECODED_TOKENS]
    cpu.reset()
    expected = cpu.feed(tokens, DECODED_TOKENS)
    try:
        actual = logits_on_adapter(adapter, subject.file, subject.context, tokens, DECODED_TOKENS)
    except RunnerError as error:
        return confirm("runtime", KL, False, str(error))
    value = kl_between(expected, actual)
    return Measurement(gate="runtime", name=KL, value=value, limit="max_runtime_kl")


def logits_on_adapter(
    adapter: Path, file: Path, context: int, tokens: list[int], keep: int
) -> Tensor:
    """The last positions', [keep, vocabulary]. It has its own process, since it may abort."""
    with TemporaryDirectory() as folder:
        result = Path(folder, "logits")
        paths = map(str, (adapter, file, result))
        call("LiteRT-LM's GPU backend", _write_logits, *paths, context, tokens, keep)
        logits: Tensor = load(result.read_bytes())["logits"]
    return logits


@torch.inference_mode()
def _write_logits(
    adapter: str, file: str, result: str, context: int, tokens: list[int], keep: int
) -> None:
    os.environ["VK_ICD_FILENAMES"] = str(Path(adapter, DRIVER))
    ctypes.CDLL(str(Path(adapter, LOADER)))  # The engine then finds it by its name.
    os.environ["TMPDIR"] = str(Path(result).parent)  # This process ends without tidying up.
    runner = EngineRunner(Path(file), context, gpu=True)
    save_file({"logits": runner.feed(tokens, keep)}, result)
