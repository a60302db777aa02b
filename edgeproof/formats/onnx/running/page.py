"""A chat page for trying a folder in one's own browser."""

import time
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from edgeproof.checkpoint.files import read_json
from edgeproof.config.pipeline import DEFAULT_CONTEXT
from edgeproof.errors import InputError
from edgeproof.formats.intact import intact_manifest
from edgeproof.formats.onnx.folder import declared_context, load_options, stop_ids
from edgeproof.formats.onnx.running.javascript import install
from edgeproof.formats.onnx.running.server import serving
from edgeproof.records.manifest import MANIFEST, read_manifest


def serve_chat(folder: Path, file: Path, tools: Path, system: str | None = None) -> None:
    """Print the page's address, and serve it until Ctrl-C."""
    settings = page_settings(folder, file) | {"system": system}
    with serving(folder, install(tools), settings) as url, suppress(KeyboardInterrupt):
        print(f"Open {url} to chat. Ctrl-C stops the server.", flush=True)
        while True:
            time.sleep(60)


def page_settings(folder: Path, file: Path) -> dict[str, object]:
    intact_manifest(file, folder)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}. Copy the model's there.")
        read_json(folder / name)
    try:
        model = onnx.load(file, "protobuf", load_external_data=False)
    except DecodeError:
        raise InputError(f"{file} is damaged, or not an ONNX model. Copy it again.") from None
    metadata = {each.key: each.value for each in model.metadata_props}
    return {
        "name": _name(folder),
        "options": load_options(file),
        "context": declared_context(metadata) or DEFAULT_CONTEXT,
        "stops": stop_ids(folder),
    }


def _name(folder: Path) -> str:
    if (folder / MANIFEST).is_file():
        return read_manifest(folder).name
    return next((part for part in folder.resolve().parts[::-1] if part != "onnx"), "onnx")
