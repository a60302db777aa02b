"""What the first release stored must open whole in every later one. Never remake these files."""

import json
import shutil
from pathlib import Path

import pytest

import edgeproof
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import Gates
from edgeproof.errors import InputError, PublishError
from edgeproof.records.evidence import Evidence
from edgeproof.records.manifest import read_manifest
from edgeproof.workspace import Workspace
from tests.artifacts import artifact
from tests.compatibility.interface import interface

STORED = Path(__file__).parent / "version-1"


def holds(new, old):
    """Later versions may add keys, and must keep every old one."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(a, b) for a, b in zip(new, old, strict=True))
    return new == old


def test_the_manifest_opens_whole():
    stored = json.loads((STORED / "manifest.json").read_text())
    assert holds(read_manifest(STORED).model_dump(mode="json"), stored)


def test_the_workspace_opens_and_its_evidence_gives_the_same_verdict(tmp_path):
    workspace = Workspace(shutil.copytree(STORED / "workspace", tmp_path / "workspace"))
    manifest = read_manifest(STORED)
    checks = []
    for stage in ("parity", "long-context", "generation", "runtime"):
        (seal,) = workspace.root.glob(f"stages/{stage}/*.json")
        entry = workspace.find(stage, seal.stem)
        assert entry.usage.seconds == json.loads(seal.read_text())["usage"]["seconds"]
        evidence = Evidence.read(entry.folder / "evidence.json")
        checks += [judge(each, Gates(**manifest.gates)) for each in evidence.measurements]
    assert tuple(check.but(key=None) for check in checks) == manifest.checks


@pytest.fixture
def published(tmp_path):
    """A folder target that has had two releases. A line of text stands for each model."""
    return shutil.copytree(STORED / "published", tmp_path / "out") / "tiny" / "xnnpack-8da8w"


def test_a_published_folder_rolls_back(published):
    with pytest.raises(PublishError, match=r"crashes or gives NaN on phones.*--force"):
        edgeproof.rollback(published.parents[1])
    edgeproof.rollback(published.parents[1], force=True)
    assert (published / "model.pte").read_text() == "Stands for a model: xnnpack-8da8w 0 0\n"


def test_a_published_folder_takes_a_new_release_and_keeps_its_own_to_go_back_to(
    published, tmp_path
):
    before, new = (published / "model.pte").read_bytes(), artifact(tmp_path / "new", weights=2)
    edgeproof.publish_folder(new, published.parents[1], max_regression=0)
    assert (published / "model.pte").read_bytes() == (new / "model.pte").read_bytes()
    edgeproof.rollback(published, force=True)
    assert (published / "model.pte").read_bytes() == before


def test_every_public_name_is_still_there():
    promised = (STORED / "interface.txt").read_text(encoding="utf-8").splitlines()
    assert set(promised) - set(interface()) == set()


def test_a_manifest_from_a_later_release_says_to_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade edgeproof"):
        read_manifest(tmp_path)
