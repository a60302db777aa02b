"""Merge a peft adapter into the text model, whatever model's names it was saved under."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from edgeproof.checkpoint.files import ADAPTER_CONFIG
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.source import BASE
from edgeproof.checkpoint.tensors import check_fit, read_tensors
from edgeproof.checkpoint.text_half import HOLDERS, in_text_half, text_name
from edgeproof.checkpoint.validate import is_multimodal
from edgeproof.errors import InputError

PREFIX = "base_model.model."
SAVED_WHOLE = re.compile(r"((base_layer|original_module)\.)?(weight|bias)|token_adapter\..+")
ADAPTER_NAME = re.compile(r"\.(modules_to_save|default)(?=\.|$)")
"""In a plain state_dict(), but not in what peft saves."""
MERGE_ERROR = 1e-3
"""Of the largest logit. Rounding in fp32 stays a hundred times under it."""


@torch.no_grad()
def merge(model: PreTrainedModel, adapter: Checkpoint) -> PreTrainedModel:
    with _blaming_peft(adapter):
        return _merge(model, adapter)


@torch.no_grad()
def merge_into_encoder(
    model: PreTrainedModel, adapter: Checkpoint
) -> tuple[PreTrainedModel, set[str]]:
    """The merged model, and the names of the weights that the adapter has whole, as a head's."""
    tensors = _renamed(read_tensors(adapter), model, multimodal=False)
    with _blaming_peft(adapter):
        wrapped = _wrapped(model, adapter, tensors)
        before = _sample_output(wrapped)
        merged = wrapped.merge_and_unload()
    _check_merged(adapter, before, _sample_output(merged))
    return merged, {key.removeprefix(PREFIX) for key in tensors}


@contextmanager
def _blaming_peft(adapter: Checkpoint) -> Iterator[None]:
    with _hidden("gptqmodel"):
        try:
            yield
        except (ValueError, TypeError, KeyError, ImportError, NotImplementedError) as error:
            raise InputError(
                f"{adapter.name}: peft cannot merge it into {adapter.full.name}: {error}"
            ) from None


def lora_factors(model: PreTrainedModel, adapter: Checkpoint) -> dict[str, tuple[Tensor, Tensor]]:
    """By layer, A [rank, in] and the scaled B [out, rank], whose product is added to its weight.

    Nothing for other adapters, nor for a LoRA that started from the weights, as PiSSA does.
    """
    settings = adapter.json_file(ADAPTER_CONFIG)
    random_start = settings.get("init_lora_weights", True) in (True, False, "gaussian")
    if settings["peft_type"] != "LORA" or not random_start:
        return {}
    tensors = _renamed(read_tensors(adapter), model, _on_multimodal(adapter))
    with _hidden("gptqmodel"):
        config = _config(adapter, model, tensors)
    factors = {}
    for name, layer in model.named_modules():
        a, b = (tensors.get(f"{PREFIX}{name}.lora_{part}.weight") for part in "AB")
        if a is None or b is None or a.dim() != 2 or not hasattr(layer, "weight"):
            continue
        alpha = config.alpha_pattern.get(name, config.lora_alpha)
        scale = alpha / len(a) ** (0.5 if config.use_rslora else 1)
        factors[name] = (a.float(), scale * b.float())
    return factors


def _merge(model: PreTrainedModel, adapter: Checkpoint) -> PreTrainedModel:
    tensors = _renamed(read_tensors(adapter), model, _on_multimodal(adapter))
    if not tensors:
        raise InputError(
            f"{adapter.name} holds no tensors for the text model. Under DeepSpeed ZeRO-3 or FSDP, "
            "gather the weights before saving."
        )
    _widen(model, tensors)
    rows = model.config.vocab_size
    _resize(model, tensors)
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    head = model.get_output_embeddings()
    wrapped = _wrapped(model, adapter, tensors)
    if any(hasattr(module, "base_layer") for module in _tables(model)):
        # The two uses of a tied table are adapted apart, so each needs its own copy to merge into.
        head.weight = nn.Parameter(head.weight.clone())
    before = _sample_output(wrapped)
    merged = wrapped.merge_and_unload()
    if any(table.weight[rows:].isnan().any() for table in _tables(merged)):
        raise InputError(
            f"{adapter.name} adds {model.config.vocab_size - rows} tokens, but lacks their rows in "
            "the embedding or the head. Train with both in modules_to_save, or convert the model "
            "that merge_and_unload() gives after training."
        )
    _check_merged(adapter, before, _sample_output(merged))
    table, head = _tables(merged)
    if tied and torch.equal(table.weight, head.weight):
        head.weight = table.weight
    return merged


def _wrapped(model: PreTrainedModel, adapter: Checkpoint, tensors: dict[str, Tensor]) -> Any:
    """The model in peft, with the adapter's tensors, all of which must fit."""
    from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

    config = _config(adapter, model, tensors)
    wrapped = PeftModel(model, config)
    expected = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    state = {ADAPTER_NAME.sub("", key): x for key, x in wrapped.state_dict().items()}
    expected |= {key: state[key] for key in state.keys() & tensors}
    check_fit(
        f"{adapter.name} does not fit {adapter.full.name}: it",
        {key.removeprefix(PREFIX): x.shape for key, x in tensors.items()},
        {key.removeprefix(PREFIX): x.shape for key, x in expected.items()},
        f"Name the model that it was trained on with {BASE}.",
    )
    set_peft_model_state_dict(wrapped, tensors)
    return wrapped


def _sample_output(model: Any) -> Tensor:
    tokens = torch.linspace(0, model.config.vocab_size - 1, 8).long()[None]
    output: Tensor = model.eval()(input_ids=tokens)[0]
    return output


def _check_merged(adapter: Checkpoint, before: Tensor, after: Tensor) -> None:
    if (after - before).abs().max() > MERGE_ERROR * before.abs().max():
        raise InputError(
            f"{adapter.name} gives other logits once merged into {adapter.full.name}, so no single "
            "file can stand for it. Train a plain LoRA."
        )


def _tables(model: PreTrainedModel) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _on_multimodal(adapter: Checkpoint) -> bool:
    return is_multimodal(adapter.full.json_file("config.json"))


def _widen(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    """To fp32, but for any further table that is not adapted: it may be half of the model."""
    for name, module in model.named_modules():
        further = isinstance(module, nn.Embedding) and module not in _tables(model)
        if not further or any(key.startswith(f"{PREFIX}{name}.") for key in tensors):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
    model.config.dtype = torch.float32


def _renamed(
    tensors: dict[str, Tensor], model: PreTrainedModel, multimodal: bool
) -> dict[str, Tensor]:
    inner = dict(model.base_model.named_children())
    renamed = {}
    for key, tensor in tensors.items():
        if key.startswith(PREFIX) or not key.startswith("base_model."):
            if multimodal and not in_text_half(key.removeprefix(PREFIX), model):
                continue
            name = text_name(key.removeprefix(PREFIX))
            is_headless = model.base_model is not model and name.partition(".")[0] in inner
            if is_headless:  # It was trained on the model without its head.
                name = f"{model.base_model_prefix}.{name}"
            key = PREFIX + name
        renamed[ADAPTER_NAME.sub("", key)] = tensor
    return renamed


def _resize(model: PreTrainedModel, tensors: dict[str, Tensor]) -> None:
    """To the vocabulary of training: tokens were added, or the table's padding was cut."""
    names = {module: name for name, module in model.named_modules()}
    sizes = [
        tensors[key].shape[0]
        for table in _tables(model)
        for part in ("", "base_layer.", "original_module.", "token_adapter.base_layer.")
        if (key := f"{PREFIX}{names[table]}.{part}weight") in tensors and tensors[key].dim() == 2
    ]
    rows = model.config.vocab_size
    if sizes and sizes[0] != rows:
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
        for table in _tables(model):
            table.weight[rows:] = torch.nan  # Until the adapter's own rows replace them.


def _config(adapter: Checkpoint, model: PreTrainedModel, tensors: dict[str, Tensor]) -> Any:
    """The adapter's config, with the text model's own names for the modules that it adapts."""
    from peft import PeftConfig
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    # With a megatron_config, peft would import whichever module the file names.
    settings = adapter.json_file(ADAPTER_CONFIG)
    config = PeftConfig.from_peft_type(**{k: v for k, v in settings.items() if "megatron" not in k})
    saved = list(read_tensors(adapter)) if _on_multimodal(adapter) else []
    holders = [each for each in HOLDERS if any(f"{each}." in key for key in saved)]

    def spellings(name: str) -> list[str]:
        inside = (name.replace("model.", f"model.{each}.", 1) for each in holders)
        return [name, *(f"{each}.{name}" for each in holders), *inside]

    layers = {name for name, module in model.named_modules() if not any(module.children())}
    targets = {name for key in tensors if (name := _adapted(key.removeprefix(PREFIX), layers))}
    # A layer that the config targets and the file lacks shows that this is another base.
    targets |= {
        name
        for name in layers
        if re.search(r"\.\d+\.", name)
        and f"{PREFIX}{name}.weight" not in tensors
        and hasattr(model.get_submodule(name), "weight")
        and all(check_target_module_exists(config, each) for each in spellings(name))
    }
    for field in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, field, None)
        if pattern:
            keys = {
                name: key
                for name in targets
                for each in spellings(name)
                if (key := get_pattern_key(pattern, each)) in pattern
            }
            setattr(config, field, {name: pattern[key] for name, key in keys.items()})
    if config.modules_to_save:
        config.modules_to_save = [text_name(name) for name in config.modules_to_save]
    if getattr(config, "target_parameters", None):
        config.target_parameters = [text_name(name) for name in config.target_parameters]
    indices = getattr(config, "trainable_token_indices", None)
    if isinstance(indices, dict):
        config.trainable_token_indices = {text_name(name): ids for name, ids in indices.items()}
    if targets:
        config.target_modules = targets
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    return config


def _adapted(key: str, layers: set[str]) -> str | None:
    """The layer that this tensor adapts, unless it is one of the layer's own."""
    for dot in re.finditer(r"\.", key):
        if key[: dot.start()] in layers and not SAVED_WHOLE.fullmatch(key[dot.end() :]):
            return key[: dot.start()]
    return None


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """peft imports every quantiser that it finds, which takes longer than the merge."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]
