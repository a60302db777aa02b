"""How Transformers.js reads a model's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.files import read_json

SECTION = "transformers.js_config"
DATA_FILES = "use_external_data_format"
FILES = {
    "fp32": "model.onnx",
    "fp16": "model_fp16.onnx",
    "q8": "model_quantized.onnx",
    "int8": "model_int8.onnx",
    "uint8": "model_uint8.onnx",
    "q4": "model_q4.onnx",
    "q4f16": "model_q4f16.onnx",
    "bnb4": "model_bnb4.onnx",
}


def dtype_of(recipe: Mapping[str, Any]) -> str:
    """What Transformers.js calls a recipe's file."""
    return "q4f16" if recipe.get("half") else {32: "fp32", 8: "q8", 4: "q4"}[recipe["bits"]]


def folder_of(file: Path) -> Path:
    """The folder with the config and the tokenizer."""
    return file.parent.parent if file.parent.name == "onnx" else file.parent


def load_options(file: Path) -> dict[str, Any]:
    """The fewest options with which `pipeline()` picks this file."""
    dtypes = {name: dtype for dtype, name in FILES.items()}
    options = {"dtype": dtypes.get(file.name, "fp32")}
    if file.name not in dtypes:
        options["model_file_name"] = file.stem
    if file.parent.name != "onnx":
        options["subfolder"] = ""
    return options


def declared_context(metadata: Mapping[str, str]) -> int | None:
    declared = metadata.get("context_length", "")
    return int(declared) if declared.isdecimal() else None


def stop_ids(folder: Path) -> list[int]:
    """The generation config overrides the model's. The tokenizer's own EOS plays no part."""
    settings: dict[str, Any] = {}
    for path in (folder / "config.json", folder / "generation_config.json"):
        found = read_json(path) if path.exists() else {}
        settings |= found | (found.get("text_config") or {})
    ids = settings.get("eos_token_id")
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def merge_config(published: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The new config, still describing the dtypes that were published before it.

    The default dtype stays the published one, so that adding a dtype changes nobody's page.
    """
    before = published.get(SECTION) or {}
    after = new.get(SECTION) or {}
    counts = before.get(DATA_FILES) or {}
    if not isinstance(counts, dict):  # One count for every file; "model" matches any dtype.
        counts = {"model": int(counts)}
    section = before | after | {DATA_FILES: counts | after.get(DATA_FILES, {})}
    if "dtype" in before:
        section["dtype"] = before["dtype"]
    return new | {SECTION: section}
