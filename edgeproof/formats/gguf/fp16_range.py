"""llama.cpp rounds a matrix's input to fp16, or to 8 bits with an fp16 scale, and so its cache.

Some CPUs' kernels skip that rounding, so a file that overflows may run well where it is checked.
The range is therefore measured on the original.
"""

from collections.abc import Mapping

import torch
from edgeproof_llama import gguf
from torch import nn
from transformers import PreTrainedModel

from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks.probes import passage
from edgeproof.config.gates import BUDGETS
from edgeproof.formats.ranges import PROBE_TOKENS, input_peaks, probe_texts
from edgeproof.quantize.overflow import FP16_MAX
from edgeproof.records.evidence import Measurement

NAME = "fp16 headroom of the matrices' inputs"
MARGIN = 2 * (BUDGETS["fp16"].min_fp16_headroom or 1)
"""Twice the gate's, which measures other text."""
Type = gguf.GGMLQuantizationType
WIDE = (Type.F32, Type.BF16)


def _linear_peaks(model: PreTrainedModel, texts: list[list[int]]) -> dict[str, float]:
    """The largest input of each linear layer, by its weight's name."""
    modules = model.named_modules()
    linears = {f"{name}.weight": each for name, each in modules if isinstance(each, nn.Linear)}
    return input_peaks(model, linears, texts)


def overflowing(model: PreTrainedModel, source: Tokenizer) -> set[str]:
    """The weights that must stay in fp32, since their inputs come near the end of fp16's range."""
    chat = source.chat([user("Hello."), assistant(passage("filler")[:400])], answer=False)
    peaks = _linear_peaks(model, [source.opening(passage("filler")), chat[-PROBE_TOKENS:]])
    return {name for name, peak in peaks.items() if peak * MARGIN > FP16_MAX}


def check_range(model: PreTrainedModel, source: Tokenizer, types: Mapping[str, int]) -> Measurement:
    """How far the matrices' inputs are from overflowing. `types` has each tensor's, by name."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(types))
    commonest = max(
        set(types.values()) - {Type.F32}, key=list(types.values()).count, default=Type.F32
    )
    headrooms = {}
    peaks = _linear_peaks(model, probe_texts(source))
    for name, peak in peaks.items():
        kind = types.get(names.get_name(name, try_suffixes=(".weight",)) or "", commonest)
        # Beside integers, only the scale of 32 inputs is in fp16: their largest over 127.
        limit = torch.finfo().max if kind in WIDE else FP16_MAX * (1 if kind == Type.F16 else 127)
        headrooms[name] = limit / max(peak, 1)
    worst = min(headrooms, key=headrooms.__getitem__)
    return Measurement(
        gate="runtime",
        name=NAME,
        value=min(headrooms[worst], FP16_MAX),
        limit="min_fp16_headroom",
        detail=f"the input of {worst} reaches {peaks[worst]:,.0f}; fp16's range ends at 65,504",
    )
