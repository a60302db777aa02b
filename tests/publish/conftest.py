"""Each kind of target, as its readers and its owner see it."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from tenacity import wait_random

from edgeproof.config.target import Target
from edgeproof.publish import release
from edgeproof.workspace import files_in
from tests import servers
from tests.artifacts import artifact


@dataclass
class Folder:
    target: Target

    def files(self, location):
        return {name: path.read_bytes() for name, path in files_in(Path(location)).items()}

    def kept(self, copy):
        return Path(copy).read_bytes()

    def put(self, location, name, content):
        path = Path(location, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@dataclass
class Bucket:
    target: Target
    traffic: servers.Traffic
    client: object
    upload = "/model.pte"
    switch = "/current.json"

    def get(self, key):
        return self.client.get_object(Bucket="models", Key=key)["Body"].read()

    def keys(self, prefix):
        listing = self.client.list_objects_v2(Bucket="models", Prefix=prefix)
        return [each["Key"] for each in listing.get("Contents", ())]

    def prefix(self, location):
        place = location.removeprefix("s3://models/")
        pointer = json.loads(self.get(f"{place}/current.json"))
        return f"{place}/releases/{pointer['release']['id']}/"

    def files(self, location):
        prefix = self.prefix(location)
        return {key.removeprefix(prefix): self.get(key) for key in self.keys(prefix)}

    def kept(self, copy):
        return self.get(copy.removeprefix("s3://models/"))

    def put(self, location, name, content):
        self.client.put_object(Bucket="models", Key=self.prefix(location) + name, Body=content)


@dataclass
class HubRepo:
    target: Target
    traffic: servers.Traffic
    server: servers.Hub
    upload = "/large/"
    switch = "/commit/main"

    @property
    def repo(self):
        return self.server.repos["acme/edge"]

    def prefix(self, location):
        return f"{location}/".removeprefix("hf://acme/edge/")

    def files(self, location):
        prefix, files = self.prefix(location), self.repo.files()
        return {n.removeprefix(prefix): files[n] for n in files if n.startswith(prefix)}

    def kept(self, copy):
        commit, _, path = copy.partition("@")[2].partition("/")
        return self.repo.files(commit)[path]

    def put(self, location, name, content):
        if "acme/edge" not in self.server.repos:
            self.server.repos["acme/edge"] = servers.Repo(False, {"0" * 40: {}})
        self.repo.commit(self.repo.files() | {self.prefix(location) + name: content})


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(release, "BACKOFF", wait_random(0, 0.1))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


@pytest.fixture
def make(tmp_path):
    return lambda *args, **keys: artifact(tmp_path / uuid.uuid4().hex, *args, **keys)


@pytest.fixture
def folder(tmp_path):
    return Folder(Target(to=str(tmp_path / "my modèls")))


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    with servers.proxy(s3_endpoint) as traffic:
        monkeypatch.setenv("AWS_ENDPOINT_URL", traffic.endpoint)
        target = Target(to=f"s3://models/{uuid.uuid4().hex}")
        yield Bucket(target, traffic, servers.s3_client(s3_endpoint))


@pytest.fixture
def hub():
    with servers.hub_server() as server:
        yield HubRepo(Target(to="hf://acme/edge"), server.traffic, server)


@pytest.fixture(params=["folder", "s3", "hub"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["s3", "hub"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", "hub"])
def shared(request):
    """The kinds of target in which a release sits among its owner's files."""
    return request.getfixturevalue(request.param)
