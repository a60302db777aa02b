"""Real servers on loopback, for tests to start and stop."""

import base64
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
from botocore.config import Config
from tenacity import Retrying, stop_after_delay, wait_fixed


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def s3_client(endpoint):
    config = Config(
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"total_max_attempts": 1},
        read_timeout=20,
    )
    return boto3.client("s3", endpoint_url=endpoint, config=config)


@contextmanager
def s3_server(folder):
    """Yield the endpoint URL of SeaweedFS if `weed` is on PATH, and otherwise of moto's server.

    It takes the credentials that are in the environment, and has one empty bucket, `models`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    port, *others = free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if shutil.which("weed"):
        command = _seaweed(folder, port, others)
    with (folder / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{port}"
    try:
        client = s3_client(endpoint)
        patiently = Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.3), reraise=True)
        patiently(client.create_bucket, Bucket="models")
        # SeaweedFS answers before its volume server has joined.
        patiently(client.put_object, Bucket="models", Key="ready", Body=b"ready")
        client.delete_object(Bucket="models", Key="ready")
        yield endpoint
    finally:
        process.kill()
        process.wait()


def _seaweed(folder, port, others):
    keys = {
        "accessKey": os.environ["AWS_ACCESS_KEY_ID"],
        "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    return [
        "weed",
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-master.peers=none",  # Or it waits 15 seconds for others.
        "-volume.max=100",
        "-volume.minFreeSpace=0",
        "-s3",
        f"-s3.config={folder / 's3.json'}",
        f"-s3.port={port}",
        "-s3.port.iceberg=0",
        *(f"-{name}={n}" for name, n in zip([*ports, "s3.port.grpc"], others, strict=True)),
    ]


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Traffic:
    """What a server has been asked, and a place to get between it and its client."""

    endpoint: str
    requests: list = field(default_factory=list)
    intercept: object = None
    """Called with a request, and a function that serves it. Returns the reply."""


@contextmanager
def http_server(serve):
    """Yield the `Traffic` of a server that answers each `Request` with `serve`'s `Reply`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            length = int(self.headers.get("Content-Length", 0))
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, self.path, headers, self.rfile.read(length))
            if len(request.body) < length:
                return  # The client has died.
            traffic.requests.append(request)
            reply = (traffic.intercept or (lambda _, then: then()))(request, lambda: serve(request))
            self.send_response_only(reply.status)
            for name, value in ({"content-length": len(reply.body)} | reply.headers).items():
                self.send_header(name, str(value))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else reply.body)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        traffic = Traffic(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield traffic
        finally:
            server.shutdown()


def proxy(endpoint):
    """An `http_server` in front of another, through which tests watch it and inject faults."""

    def forward(request):
        with closing(HTTPConnection(urlsplit(endpoint).netloc, timeout=60)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            return Reply(reply.status, reply.read(), headers)

    return http_server(forward)


@contextmanager
def hub_server():
    """Yield a `Hub`, with this process's client and its children's logged in to it."""
    from huggingface_hub import constants

    hub = Hub()
    with http_server(hub.serve) as hub.traffic:
        environment = {
            "HF_ENDPOINT": hub.traffic.endpoint,
            "HF_TOKEN": Hub.TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_OFFLINE": "0",
        }
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.multiple(constants, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False),
        ):
            yield hub


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)
    """Each commit's files, oldest first."""

    @property
    def head(self):
        return next(reversed(self.commits))

    def files(self, revision="main"):
        return self.commits[self.head if revision == "main" else revision]

    def last_change(self, path, revision):
        content, since = None, None
        for commit, files in self.commits.items():
            if files.get(path) != content:
                content, since = files.get(path), commit
            if commit == revision:
                break
        return since

    def commit(self, files):
        self.commits[os.urandom(20).hex()] = files


class Hub:
    """As much of the Hub's API as the real client needs to publish. The user is `acme`."""

    TOKEN, READ_TOKEN = "hf_standInTokenThatCanWrite", "hf_standInTokenThatCanOnlyRead"
    LARGE = ("*.pte", "*.pt2", "*.onnx", "*.onnx_data*", "*.safetensors")
    LICENCES = ("apache-2.0", "gemma", "mit", "other")

    def __init__(self):
        self.repos, self.large, self.traffic = {}, {}, None
        self._lock = threading.Lock()

    def serve(self, request):
        repo = r"(?P<name>[^/]+/[^/]+)"
        routes = {
            "/api/whoami-v2": self._whoami,
            "/api/repos/create": self._create,
            "/api/validate-yaml": self._validate,
            r"/large/(?P<oid>\w+)": self._put,
            rf"/api/models/{repo}(/revision/main)?": self._info,
            rf"/api/models/{repo}/auth-check/write": lambda _, name: _json({}),
            rf"/api/models/{repo}/tree/(?P<revision>\w+)": self._tree,
            rf"/api/models/{repo}/paths-info/(?P<revision>\w+)": self._tree,
            rf"/api/models/{repo}/preupload/main": self._preupload,
            rf"/api/models/{repo}/commit/main": self._commit,
            rf"/{repo}\.git/info/lfs/objects/batch": self._batch,
            rf"/{repo}/resolve/(?P<revision>\w+)/(?P<path>.+)": self._resolve,
        }
        with self._lock:
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, request.path):
                    parts = match.groupdict()
                    return self._refusal(request, parts) or route(request, **parts)
        return _refused(404, "No such route")

    def _refusal(self, request, parts):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if "oid" not in parts and token not in (self.TOKEN, self.READ_TOKEN):
            return _refused(401, "Invalid credentials in Authorization header")
        if "name" in parts and parts["name"] not in self.repos:
            return _refused(404, "Repository not found", "RepoNotFound")
        if re.search("/(write|create|batch|commit/main)$", request.path) and token != self.TOKEN:
            return _refused(403, "This token cannot write")
        if "revision" in parts and parts["revision"] not in (
            "main",
            *self.repos[parts["name"]].commits,
        ):
            return _refused(404, "Revision not found", "RevisionNotFound")
        return None

    def _whoami(self, request):
        role = "write" if request.headers["authorization"].endswith(self.TOKEN) else "read"
        return _json({"name": "acme", "orgs": [], "auth": {"accessToken": {"role": role}}})

    def _create(self, request):
        asked = json.loads(request.body)
        name = f"{asked['organization']}/{asked['name']}"
        url = {"url": f"{self.traffic.endpoint}/{name}"}
        if name in self.repos:
            return _json(url, 409)
        self.repos[name] = Repo(private=asked.get("visibility") == "private")
        self.repos[name].commit({".gitattributes": b"*.pte filter=lfs\n"})
        return _json(url)

    def _info(self, _, name):
        return _json({"id": name, "sha": self.repos[name].head})

    def _tree(self, request, name, revision):
        files = self.repos[name].files(revision)
        asked = parse_qs(request.body.decode()).get("paths", files)
        entries = [self._describe(path, files[path]) for path in asked if path in files]
        for entry in entries if b"expand=true" in request.body.lower() else ():
            oid = self.repos[name].last_change(entry["path"], revision)
            entry["lastCommit"] = {"id": oid, "title": "", "date": "2026-01-01T00:00:00.000Z"}
        return _json(entries)

    def _validate(self, request):
        licence = re.search("^license: (.*)", json.loads(request.body)["content"], re.MULTILINE)
        if licence and licence[1] not in self.LICENCES:
            return _json({"errors": [{"message": '"license" must be one of [...]'}]}, 400)
        return _json({})

    def _describe(self, path, content):
        oid = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        entry = {"type": "file", "path": path, "size": len(content), "oid": oid}
        if self._is_large(path):
            digest = hashlib.sha256(content).hexdigest()
            entry["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 134}
        return entry

    def _is_large(self, path):
        return any(fnmatch(path, pattern) for pattern in self.LARGE)

    def _is_ignored(self, name, path):
        patterns = self.repos[name].files().get(".gitignore", b"").decode().split()
        return any(fnmatch(path, pattern) for pattern in patterns)

    def _preupload(self, request, name):
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if self._is_large(file["path"]) else "regular",
                "shouldIgnore": self._is_ignored(name, file["path"]),
            }
            for file in json.loads(request.body)["files"]
        ]
        return _json({"files": files})

    def _batch(self, request, name):
        objects = json.loads(request.body)["objects"]
        for each in objects:
            if each["oid"] not in self.large:
                href = f"{self.traffic.endpoint}/large/{each['oid']}?signature=signed-for-upload"
                each["actions"] = {"upload": {"href": href}}
        return _json({"objects": objects})

    def _put(self, request, oid):
        if hashlib.sha256(request.body).hexdigest() != oid:
            return _refused(400, "The content does not match its digest")
        self.large[oid] = request.body
        return Reply()

    def _commit(self, request, name):
        repo = self.repos[name]
        header, *lines = map(json.loads, request.body.splitlines())
        if header["value"].get("parentCommit", repo.head) != repo.head:
            return _refused(412, "A commit has happened since")
        files = dict(repo.files())
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif not self._is_ignored(name, value["path"]):
                large = kind == "lfsFile"
                content = self.large[value["oid"]] if large else base64.b64decode(value["content"])
                files[value["path"]] = content
        repo.commit(files)
        url = f"{self.traffic.endpoint}/{name}/commit/{repo.head}"
        return _json({"commitUrl": url, "commitOid": repo.head})

    def _resolve(self, _, name, revision, path):
        files = self.repos[name].files(revision)
        return Reply(body=files[path]) if path in files else _refused(404, path, "EntryNotFound")


def _json(value, status=200):
    return Reply(status, json.dumps(value).encode(), {"content-type": "application/json"})


def _refused(status, message, code=""):
    return Reply(status, message.encode(), {"x-error-code": code, "x-error-message": message})
