"""Refusals that need only a config or a file's header."""

import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from edgeproof.errors import InputError

GGUF_ADVICE = "GGUF files are already converted. Use the original safetensors checkpoint."
DECODER_ENDINGS = ("ForCausalLM", "LMHeadModel", "WithLMHead", "GenerationDecoder")
HALVES = {"text_config", "vision_config", "audio_config"}
MERGED_ADAPTERS = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "VERA")
TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS", "TOKEN_CLS")
OLD_TORCH_SAVE = b"\x80\x02\x8a\x0al\xfc"


def is_multimodal(config: dict[str, Any]) -> bool:
    return any(config.get(half) for half in HALVES)


def check_adapter(name: str, config: dict[str, Any]) -> None:
    kind = config.get("peft_type")
    task = config.get("task_type")
    if not kind:
        raise InputError(f"{name}: adapter_config.json has no peft_type. Save it with peft.")
    if kind not in MERGED_ADAPTERS:
        raise InputError(
            f"{name} is a {kind} adapter, and only {', '.join(MERGED_ADAPTERS)} are merged here. "
            "If peft's merge_and_unload() takes it, convert the result."
        )
    if task and task not in TASKS:
        raise InputError(f"{name} is an adapter for {task}. Only {', '.join(TASKS)} are converted.")


def check_has_type(name: str, config: dict[str, Any]) -> None:
    if not config.get("model_type"):
        raise InputError(f"{name}: config.json has no model_type. Save it with transformers.")


def check_decoder(name: str, config: dict[str, Any]) -> None:
    architectures = config.get("architectures") or []
    endings: tuple[str, ...] = DECODER_ENDINGS
    if is_multimodal(config):
        endings += ("ForConditionalGeneration",)
    decoder = not architectures or any(kind.endswith(endings) for kind in architectures)
    # AutoModel saves a decoder without its head, which a tied model does not need.
    bare = "num_key_value_heads" in config
    decoder |= bare and all(kind.endswith("Model") for kind in architectures)
    if config.get("is_encoder_decoder") or not decoder:
        kind = architectures[0] if architectures else config["model_type"]
        raise InputError(
            f"{name} is a {kind}. Only decoder language models, embedding models, rerankers and "
            "classifiers can be converted."
        )


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def check_weight_file(path: Path) -> None:
    check_not_lfs_pointer(path)
    damaged = f"{path} is truncated or damaged ({{}}). Copy or download it again."
    if path.suffix == ".bin":
        with path.open("rb") as file:
            old = file.read(len(OLD_TORCH_SAVE)) == OLD_TORCH_SAVE
        if not (old or zipfile.is_zipfile(path)):
            raise InputError(damaged.replace("{}", "not a torch.save archive"))
        return
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise InputError(damaged.replace("{}", str(error))) from None
