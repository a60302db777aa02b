"""A chat page for trying a folder in one's own browser."""

import time
from contextlib import suppress
from pathlib import Path

from edgeproof.formats.onnx.folder import load_options
from edgeproof.formats.onnx.javascript import install
from edgeproof.formats.onnx.server import serving


def serve_chat(folder: Path, file: Path, tools: Path) -> None:
    """Print the page's address, and serve it until Ctrl-C."""
    settings = {"name": folder.resolve().name, "options": load_options(file)}
    with serving(folder, install(tools), settings) as url, suppress(KeyboardInterrupt):
        print(f"Open {url} to chat. Ctrl-C stops the server.", flush=True)
        while True:
            time.sleep(60)
