"""Serve a model, Transformers.js and our pages on loopback."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from shutil import copyfileobj
from threading import Thread
from typing import Any
from urllib.parse import unquote, urlsplit

WEB = Path(__file__).parent / "web"
TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".json": "application/json",
    ".wasm": "application/wasm",
}


def routes(folder: Path, packages: Path) -> dict[str, Path]:
    """All that is served, by URL. Nothing else in the model's folder can be reached."""
    modules = packages / "node_modules"
    roots = {
        "": (WEB, ["*"]),
        "/model": (folder, ["*.json", "*.jinja", "*.onnx*", "onnx/*"]),
        "/transformers": (modules / "@huggingface/transformers/dist", ["transformers.js"]),
        "/onnxruntime": (modules / "onnxruntime-web/dist", ["ort*"]),
    }
    return {"/": WEB / "index.html"} | {
        f"{prefix}/{path.relative_to(root).as_posix()}": path
        for prefix, (root, patterns) in roots.items()
        for pattern in patterns
        for path in root.glob(pattern)
        if path.is_file()
    }


@contextmanager
def serving(folder: Path, packages: Path, settings: object = None) -> Iterator[str]:
    """Yields the URL. `settings` is served as /settings.json."""
    files = routes(folder, packages)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path = unquote(urlsplit(self.path).path).replace("//", "/")
            # Another name for this address is a web page that rebound its own.
            if self.headers.get("Host", "").split(":")[0] not in ("127.0.0.1", "localhost"):
                self.send_error(HTTPStatus.FORBIDDEN)
            elif path == "/settings.json":
                body = json.dumps(settings).encode()
                self.begin(".json", len(body))
                self.wfile.write(body)
            elif path in files:
                self.begin(files[path].suffix, files[path].stat().st_size)
                with files[path].open("rb") as file, suppress(ConnectionError):
                    copyfileobj(file, self.wfile)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def begin(self, suffix: str, length: int) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", TYPES.get(suffix, "application/octet-stream"))
            self.send_header("Content-Length", str(length))
            self.send_header("Cache-Control", "no-store")
            # WASM threads need a cross-origin isolated page.
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
