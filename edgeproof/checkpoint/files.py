"""Which of a checkpoint's files matter. Optimizer state and earlier saves never do."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.validate import GGUF_ADVICE, check_not_lfs_pointer
from edgeproof.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
OTHER_SAVES = {
    r".*\.gguf": GGUF_ADVICE,
    r"(\d+_)?adapters\.(safetensors|npz)": "this is an MLX adapter, which peft cannot read. "
    "Run `mlx_lm.fuse --dequantize` with its --model and --adapter-path, and convert the result.",
    r"modules\.json": "its transformer's files are not beside modules.json. Load it with "
    "sentence-transformers, and save it again.",
    r"zero_to_fp32\.py": "this is a DeepSpeed ZeRO checkpoint, whose weights are still in shards. "
    "Gather them with its zero_to_fp32.py, and put config.json beside the result.",
}
TEMPLATES = "additional_chat_templates"
MODULES = "modules.json"
SENTENCE_TRANSFORMERS_FILES = (
    MODULES,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
"""Of sentence-transformers' modules after the first, such as 2_Dense."""
SIDE_FILES = {
    *SENTENCE_TRANSFORMERS_FILES,
    ADAPTER_CONFIG,
    "README.md",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
}
LEGAL_FILE = re.compile(r"(licen[cs]e|notice|use_policy)[\w-]*(\.txt|\.md)?", re.IGNORECASE)
VOCABULARY_FILE = re.compile(
    r"tokenizer(\.\d[\d.]*)?\.json|tekken\.json|vocab\.(json|txt)"
    r"|(tokenizer|tiktoken|spiece|spm|sentencepiece(\.bpe)?)\.model"
)
TOKENIZER_FILE = re.compile(
    rf"{VOCABULARY_FILE.pattern}|merges\.txt|bpe\.codes|chat_template\.(jinja|json)"
    rf"|(added_tokens|emoji|special_tokens_map|tokenizer_config)\.json|{TEMPLATES}/[^/\\]+\.jinja"
)
"""Everything that AutoTokenizer may read, beside config.json."""


def is_side_file(name: str) -> bool:
    kinds = (LEGAL_FILE, TOKENIZER_FILE, MODULE_FILE)
    return name in SIDE_FILES or any(kind.fullmatch(name) for kind in kinds)


def names_in(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*"), *folder.glob("[1-9]*_*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def read_json(path: Path) -> dict[str, Any]:
    check_not_lfs_pointer(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def holds_model(names: Collection[str]) -> bool:
    return "config.json" in names and any(
        name in names or f"{name}.index.json" in names for name in MODEL_WEIGHTS
    )


def weight_files(model: str, folder: Path, names: Collection[str]) -> list[str]:
    """The files that transformers or peft would load, in their order of preference."""
    adapter = ADAPTER_CONFIG in names
    candidates = ADAPTER_WEIGHTS if adapter else MODEL_WEIGHTS
    for name in candidates if adapter or "config.json" in names else ():
        if name in names:
            return [name]
        index = f"{name}.index.json"
        if index in names:
            places = read_json(folder / index).get("weight_map")
            if not places or not isinstance(places, dict):
                raise InputError(f"{model}: {index} has no weight_map. Copy it again.")
            shards = sorted(set(map(str, places.values())))
            missing = [shard for shard in shards if shard not in names]
            if missing:
                raise InputError(f"{model}: the shard {missing[0]} is missing. Copy it again.")
            return shards
    for pattern, advice in OTHER_SAVES.items():
        if any(re.fullmatch(pattern, name, re.IGNORECASE) for name in names):
            raise InputError(f"{model}: {advice}")
    if not adapter and set(ADAPTER_WEIGHTS) & set(names):
        raise InputError(f"{model} has an adapter's weights but no {ADAPTER_CONFIG}. Copy it too.")
    lacking = " or ".join(candidates) if adapter or "config.json" in names else "config.json"
    saved = sorted(path.name for path in folder.glob("checkpoint-*"))
    advice = (
        f"Choose one of its {', '.join(saved)}." if saved else "Save it with save_pretrained()."
    )
    raise InputError(f"{model} has no {lacking}. {advice}")
