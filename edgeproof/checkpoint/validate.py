"""Refusals that need only a config or a file's header."""

import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from edgeproof.errors import InputError

GGUF_ADVICE = "GGUF files are already converted. Use the original safetensors checkpoint."
DECODER_ENDINGS = ("ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration")


def check_config(name: str, config: dict[str, Any]) -> None:
    if config.get("quantization_config") or config.get("quantization"):
        raise InputError(f"{name} is already quantised. Use the original fp32, bf16 or fp16 model.")
    if not config.get("model_type"):
        raise InputError(f"{name}: config.json has no model_type. Save it with transformers.")
    architectures = config.get("architectures") or []
    decoder = not architectures or any(kind.endswith(DECODER_ENDINGS) for kind in architectures)
    if config.get("is_encoder_decoder") or not decoder:
        kind = architectures[0] if architectures else config["model_type"]
        raise InputError(f"{name} is a {kind}. Only decoder language models can be converted.")


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def check_weight_file(path: Path) -> None:
    check_not_lfs_pointer(path)
    damaged = f"{path} is truncated or damaged ({{}}). Copy or download it again."
    if path.suffix == ".bin":
        if not zipfile.is_zipfile(path):
            raise InputError(damaged.replace("{}", "not a torch.save archive"))
        return
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise InputError(damaged.replace("{}", str(error))) from None
