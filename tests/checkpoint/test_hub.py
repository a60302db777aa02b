"""The real Hub client, against a loopback server that answers as the Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from edgeproof.checkpoint.source import download, resolve
from edgeproof.errors import InputError
from edgeproof.workspace import Workspace

COMMIT = "c" * 40


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny().iterdir()}
    files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, name = self.path.partition("?")[0], unquote(self.path).split("/", 5)[-1]
            if "me/absent" in path:
                self.reply(404, {"X-Error-Code": "RepoNotFound"})
            elif "/nope" in path:
                self.reply(404, {"X-Error-Code": "RevisionNotFound"})
            elif path.startswith("/api/"):
                siblings = [{"rfilename": each} for each in [*files, "onnx/model.onnx"]]
                self.reply(
                    200,
                    {},
                    json.dumps({"id": "me/x", "sha": COMMIT, "siblings": siblings}).encode(),
                )
            elif "me/gated" in path:
                self.reply(401, {"X-Error-Code": "GatedRepo"})
            elif span := self.headers.get("Range"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                self.reply(206, {}, files[name][first : last + 1])
            else:
                server.fetched += [name] * (self.command == "GET")
                etag = hashlib.sha256(files[name]).hexdigest()
                self.reply(200, {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}, files[name])

        do_HEAD = do_GET

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, url = files, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server
        server.shutdown()


def test_resolving_fetches_no_weights_and_a_warm_cache_works_offline(hub, tiny):
    workspace = Workspace.open()
    checkpoint = resolve("me/model", workspace)
    digests = dict(checkpoint.digests)
    assert digests.pop("additional_chat_templates/tool_use.jinja")
    assert (checkpoint.revision, digests) == (COMMIT, resolve(str(tiny()), workspace).digests)
    assert "model.safetensors" not in hub.fetched
    download(checkpoint, workspace)
    hub.shutdown()
    hub.server_close()
    assert resolve("me/model", workspace) == checkpoint
    download(checkpoint, workspace)
    with pytest.raises(InputError, match="cannot be reached"):
        resolve("me/other", workspace)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("me/gated", "is gated. Accept its terms"),
        ("me/absent", "the Hub has no model of that name"),
        ("me/model@nope", "has no revision nope"),
        ("./no/such/folder", "is not a folder"),
    ],
)
def test_causes_are_told_apart(hub, model, cause):
    with pytest.raises(InputError, match=cause):
        resolve(model, Workspace.open())


def claim_4_bits(hub):
    config = json.loads(hub.files["config.json"]) | {"quantization_config": {"load_in_4bit": True}}
    hub.files["config.json"] = json.dumps(config).encode()


def test_a_stale_quantization_config_is_told_without_fetching_weights(hub):
    claim_4_bits(hub)
    assert list(resolve("me/model", Workspace.open()).weights) == ["model.safetensors"]
    assert "model.safetensors" not in hub.fetched


def test_an_adapter_on_a_4_bit_repo_is_told_the_likely_base(hub, tmp_path):
    claim_4_bits(hub)
    hub.files["model.safetensors"] = save({"packed": torch.zeros(8, dtype=torch.uint8)})
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": "me/model-unsloth-bnb-4bit"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    (adapter / "adapter_model.safetensors").write_bytes(hub.files["model.safetensors"])
    with pytest.raises(InputError, match=r"QLoRA.*--base.*It may be me/model\.$"):
        resolve(str(adapter), Workspace.open())
    assert "model.safetensors" not in hub.fetched
