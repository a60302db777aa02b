"""Whether a checkpoint is really quantised. A 16-bit merge often keeps its QLoRA's config."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

KEYS = ("quantization_config", "quantization")
PLAIN_TYPES = {"F64", "F32", "F16", "BF16"}
PACKING_METHODS = (None, "awq", "bitsandbytes", "fp8", "gptq", "hqq", "mxfp4")
"""These store other types than plain floats. MLX names no method. BitNet's rounds as it runs."""
ADVICE = "is already quantised. Use the original fp32, bf16 or fp16 model."


def stated_quantisation(config: dict[str, Any]) -> list[Any]:
    """What a config, or that of its text half, says under `KEYS`."""
    halves = (config, config.get("text_config") or {})
    return [half[key] for half in halves for key in KEYS if half.get(key)]


def without_quantisation(config: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in KEYS}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantisation(plain["text_config"])
    return plain


def is_quantised(config: dict[str, Any], types: Iterable[str]) -> bool:
    """`types` are its tensors', as safetensors names them. They are read only if need be."""
    stated = stated_quantisation(config)
    methods = [each.get("quant_method") if isinstance(each, dict) else each for each in stated]
    if any(method not in PACKING_METHODS for method in methods):
        return True
    return bool(stated) and any(each not in PLAIN_TYPES for each in types)


def types_in(path: Path) -> set[str]:
    with safe_open(path, "numpy") as file:
        return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
