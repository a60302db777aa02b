"""Load a checkpoint with stock transformers, and refuse one that does not load exactly."""

from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

from edgeproof.checkpoint.adapter import merge
from edgeproof.checkpoint.source import Checkpoint
from edgeproof.checkpoint.tensors import check_fit, read_tensors, unwrapped
from edgeproof.checkpoint.widen import widen_on_use
from edgeproof.errors import InputError
from edgeproof.process.memory import WIDEN_UP_TO_BYTES

SAME_SAVE = "config.json and the weights must come from the same save."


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
        model = merge(model, checkpoint)
    # Training can part a tied head from the table and leave the config as it was.
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    model.config.tie_word_embeddings = head.weight is table.weight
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
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    tensors = unwrapped(read_tensors(full), kind.base_model_prefix)
    if unmerged := [key for key in tensors if ".lora_" in key or ".base_layer." in key]:
        raise InputError(
            f"{full.name} holds an adapter's layers unmerged, such as {min(unmerged)}. "
            "Save the model that merge_and_unload() gives, or the adapter alone."
        )
    found = {key: tensor.shape for key, tensor in tensors.items()}
    if any(0 in shape for shape in found.values()):  # Before random weights fill their place.
        with torch.device("meta"):
            shapes = {key: tensor.shape for key, tensor in kind(config).named_parameters()}
        check_fit(full.name, {key: found[key] for key in found.keys() & shapes}, shapes, SAME_SAVE)
    # The type in the files, whatever the config claims; fp32 holds any mixture exactly.
    types = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=types.pop() if len(types) == 1 and not checkpoint.base else torch.float32,
        attn_implementation="eager",
        generation_config=GenerationConfig(),
        ignore_mismatched_sizes=True,  # So that they are reported, by name, below.
        output_loading_info=True,
    )
    wrong, state = {key: shape for key, shape, _ in report["mismatched_keys"]}, model.state_dict()
    headless = report["missing_keys"] == {"lm_head.weight"}
    check_fit(
        full.name,
        wrong | {key: found.get(key, ()) for key in report["unexpected_keys"]},
        {key: state[key].shape for key in (*wrong, *report["missing_keys"])},
        "It was saved without its head: use AutoModelForCausalLM." if headless else SAME_SAVE,
    )
    return model
