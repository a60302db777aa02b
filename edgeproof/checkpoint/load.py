"""Load a checkpoint with stock transformers, and refuse one that does not load exactly."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig
from transformers.modeling_utils import load_state_dict

from edgeproof.checkpoint.source import Checkpoint
from edgeproof.checkpoint.widen import widen_on_use
from edgeproof.errors import InputError
from edgeproof.process.memory import WIDEN_UP_TO_BYTES

TEXT_HALF = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
VISION_HALF = ("vision_tower.", "multi_modal_projector.")


def load_config(checkpoint: Checkpoint) -> Any:
    settings = checkpoint.full.json_file("config.json")
    kind = settings["model_type"]
    if kind not in CONFIG_MAPPING:
        cause = "needs remote code, which is never run" if "auto_map" in settings else "is unknown"
        raise InputError(
            f"{checkpoint.name}: the model type {kind} {cause}. "
            "Use a checkpoint of an architecture that transformers includes."
        )
    try:
        config = CONFIG_MAPPING[kind].from_dict(settings).get_text_config()
    except Exception as error:  # Each config class raises its own kinds.
        raise InputError(f"{checkpoint.name}: config.json is not valid: {error}") from None
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{checkpoint.name}: {kind} is not a decoder language model.")
    return config


def load_model(checkpoint: Checkpoint, generating: bool = False) -> Any:
    """The text model, computing in fp32 with eager attention.

    Linear weights stay memory-mapped in their stored type and are widened for each use, which is
    exact. That is slow token by token, so `generating` widens a small model once instead.
    """
    model = _from_pretrained(checkpoint)
    if checkpoint.base:
        with _hidden("gptqmodel"):
            model = _merge(model, checkpoint)
    model.eval().requires_grad_(False)
    if generating:
        small = 4 * model.num_parameters() <= WIDEN_UP_TO_BYTES
        (model if small else model.get_output_embeddings()).float()
    widen_on_use(model)
    return model


def window_of(config: Any, context: int) -> int | None:
    """The sliding window, if any layer has one that the context goes past."""
    window: int | None = getattr(config, "sliding_window", None)
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return window if sliding and window and window < context else None


def check_finite(name: str, model: Any) -> None:
    for key, tensor in model.named_parameters():
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise InputError(
                f"{name}: {key} holds NaN or infinite values. "
                "Training diverged or overflowed; use an earlier checkpoint."
            )


def _from_pretrained(checkpoint: Checkpoint) -> Any:
    config, full = load_config(checkpoint), checkpoint.full
    multimodal = "text_config" in full.json_file("config.json")
    try:
        model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            full.folder,
            config=config,
            dtype=torch.float32 if checkpoint.base else _stored_type(full),
            attn_implementation="eager",
            key_mapping=TEXT_HALF if multimodal else None,
            generation_config=GenerationConfig(),
            weights_only=True,
            ignore_mismatched_sizes=True,  # So that they are reported, by name, below.
            output_loading_info=True,
        )
    except pickle.UnpicklingError:
        raise InputError(
            f"{full.name}: its .bin file holds more than tensors, and pickled code is never run. "
            "Save the model as safetensors."
        ) from None
    faults = {
        "lacks": list(report["missing_keys"]),
        "has the wrong shape for": [key for key, *_ in report["mismatched_keys"]],
        "has no place for": [
            key for key in report["unexpected_keys"] if not any(p in key for p in VISION_HALF)
        ],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(
                f"{full.name} {fault} {len(keys)} tensor(s), first {min(keys)}. "
                "config.json and the weights must come from the same save."
            )
    return model


def _stored_type(checkpoint: Checkpoint) -> torch.dtype:
    """The type in the files, whatever the config claims; fp32 holds any mixture exactly."""
    types = {
        tensor.dtype
        for name in checkpoint.weights
        for tensor in load_state_dict(str(checkpoint.folder / name), "meta").values()
        if tensor.is_floating_point()
    }
    return types.pop() if len(types) == 1 else torch.float32


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """peft imports every quantiser that it finds, which takes longer than the merge."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


def _merge(model: Any, adapter: Checkpoint) -> Any:
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(str(adapter.folder))
    wrapped = PeftModel(model, config)
    try:
        report = wrapped.load_adapter(str(adapter.folder), "default", key_mapping=TEXT_HALF)
    except (RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"{adapter.name} does not fit {adapter.full.name}: {error}") from None
    unused = [key for key in report.unexpected_keys if not any(p in key for p in VISION_HALF)]
    if keys := report.missing_keys + unused:
        raise InputError(
            f"{adapter.name} does not fit {adapter.full.name}: {keys[0]} is in only one of them. "
            "Check base_model_name_or_path."
        )
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if any(hasattr(module, "base_layer") for module in (head, table)):
        # The two uses of a tied table are adapted apart, so each needs its own copy to merge into.
        inner = getattr(head, "base_layer", head)
        inner.weight = nn.Parameter(inner.weight.clone())
    return wrapped.merge_and_unload()
