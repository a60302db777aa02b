"""Load a checkpoint with stock transformers, and refuse one that does not load exactly."""

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig, PreTrainedModel

from edgeproof.checkpoint import mlx, quantised
from edgeproof.checkpoint.adapter import merge
from edgeproof.checkpoint.beside import holds_update
from edgeproof.checkpoint.conv1d import as_linear
from edgeproof.checkpoint.long_rope import settle_long_rope
from edgeproof.checkpoint.meta_model import meta_model
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.tensors import check_fit, read_tensors, unwrapped
from edgeproof.checkpoint.text_half import in_text_half, text_class, text_name, with_own_stem
from edgeproof.checkpoint.validate import is_multimodal
from edgeproof.checkpoint.widen import widen_on_use
from edgeproof.errors import InputError
from edgeproof.process.memory import WIDEN_UP_TO_BYTES

SAME_SAVE = "config.json and the weights must come from the same save."
PLAIN_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def config_of(checkpoint: Checkpoint) -> PreTrainedConfig:
    settings = quantised.without_quantisation(checkpoint.full.json_file("config.json"))
    kind = settings["model_type"]
    if kind not in CONFIG_MAPPING:
        cause = "needs remote code, which is never run" if "auto_map" in settings else "is unknown"
        raise InputError(
            f"{checkpoint.name}: the model type {kind} {cause}. "
            "Use a checkpoint of an architecture that transformers includes."
        )
    try:
        # transformers writes infinity, which JSON lacks, as an object.
        whole = CONFIG_MAPPING[kind].from_dict(PreTrainedConfig._decode_special_floats(settings))
        whole.get_text_config()
    except Exception as error:  # Each config class raises its own kinds.
        raise InputError(f"{checkpoint.name}: config.json is not valid: {error}") from None
    return whole


def architecture(checkpoint: Checkpoint) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """The text model's class and config."""
    whole = config_of(checkpoint)
    config = whole.get_text_config()
    found = text_class(whole)
    if not found:
        raise InputError(f"{checkpoint.name}: {whole.model_type} is not a decoder language model.")
    if getattr(whole, "tie_word_embeddings", False):  # A text half's config need not repeat it.
        config.tie_word_embeddings = True
    return found, config


def load_model(
    checkpoint: Checkpoint, generating: bool = False, context: int = 0
) -> PreTrainedModel:
    """The text model, computing in fp32 with eager attention.

    Linear weights stay memory-mapped in their stored type and are widened for each use, which is
    exact. That is slow token by token, so `generating` widens a small model once instead.
    A job gives its `context`, by which LongRoPE takes its angles.
    """
    model = with_own_stem(_from_pretrained(checkpoint))
    beside = checkpoint.full.adapter_beside
    if beside and not holds_update(model, beside):
        model = merge(model, beside)
    if checkpoint.base:
        model = merge(model, checkpoint)
    settle_long_rope(as_linear(model), context)
    # Training can part a tied head from the table and leave the config as it was.
    head = model.get_output_embeddings()
    table = model.get_input_embeddings()
    model.config.tie_word_embeddings = head.weight is table.weight
    model.eval().requires_grad_(False)
    if generating:
        small = 4 * model.num_parameters() <= WIDEN_UP_TO_BYTES
        (model if small else model.get_output_embeddings()).float()
    widen_on_use(model)
    return model


def window_of(config: PreTrainedConfig, context: int) -> int | None:
    """The sliding window, if any layer has one that the context goes past."""
    window: int | None = getattr(config, "sliding_window", None)
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return window if sliding and window and window < context else None


def check_finite(name: str, model: nn.Module) -> None:
    for key, tensor in model.named_parameters():
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise InputError(
                f"{name}: {key} holds NaN or infinite values. "
                "Training diverged or overflowed; use an earlier checkpoint."
            )


def _from_pretrained(checkpoint: Checkpoint) -> PreTrainedModel:
    kind, config = architecture(checkpoint)
    full = checkpoint.full
    empty = with_own_stem(meta_model(kind, config))
    tensors = unwrapped(read_tensors(full), empty.base_model_prefix)
    settings = full.json_file("config.json")
    packed = any(x.dtype not in PLAIN_TYPES for x in tensors.values())
    if packed and quantised.stated_quantisation(settings):
        raise InputError(f"{full.name} {quantised.ADVICE}")
    if is_multimodal(settings):
        tensors = {text_name(key): x for key, x in tensors.items() if in_text_half(key, empty)}
    tensors = mlx.from_mlx(tensors, config.model_type)
    unmerged = [key for key in tensors if ".lora_" in key or ".base_layer." in key]
    if unmerged:
        raise InputError(
            f"{full.name} holds an adapter's layers unmerged, such as {min(unmerged)}. "
            "Save the model that merge_and_unload() gives, or the adapter alone."
        )
    found = {key: tensor.shape for key, tensor in tensors.items()}
    if any(0 in shape for shape in found.values()):  # Before random weights fill their place.
        shapes = {key: tensor.shape for key, tensor in empty.named_parameters()}
        check_fit(full.name, {key: found[key] for key in found.keys() & shapes}, shapes, SAME_SAVE)
    dtype, others = _types(tensors, empty)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        generation_config=GenerationConfig(),
        ignore_mismatched_sizes=True,  # So that they are reported, by name, below.
        output_loading_info=True,
    )
    wrong = {key: shape for key, shape, _ in report["mismatched_keys"]}
    state = model.state_dict()
    advice = mlx.ADVICE if mlx.is_other_mlx(full, config.model_type) else SAME_SAVE
    if report["missing_keys"] == {"lm_head.weight"}:
        advice = "It was saved without its head: use AutoModelForCausalLM."
    check_fit(
        full.name,
        wrong | {key: found.get(key, ()) for key in report["unexpected_keys"]},
        {key: state[key].shape for key in (*wrong, *report["missing_keys"])},
        advice,
    )
    for key, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = others.get(key, tensor.data)
    for key, buffer in model.named_buffers():
        if key not in state and buffer.dtype == dtype != torch.float32:  # Computed, and rounded.
            buffer.data = empty.get_buffer(key)
    return model


def _types(
    tensors: dict[str, Tensor], model: PreTrainedModel
) -> tuple[torch.dtype, dict[str, Tensor]]:
    """The type of most weights, whatever the config claims, and the tensors that have another."""
    floats = {key: x for key, x in tensors.items() if x.is_floating_point()}
    dtype = max(floats.values(), key=torch.numel, default=torch.zeros(0)).dtype
    others = {key: x for key, x in floats.items() if x.dtype != dtype}
    # One that transformers renames cannot be put back, and fp32 holds any mixture exactly.
    return (dtype, others) if others.keys() <= model.state_dict().keys() else (torch.float32, {})
