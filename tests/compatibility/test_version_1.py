"""What the first release stored must open whole in every later one. Never remake these files."""

import json
import shutil
from pathlib import Path

import pytest

from edgeproof.checks.verdict import judge
from edgeproof.config.gates import Gates
from edgeproof.errors import InputError
from edgeproof.evidence import Evidence
from edgeproof.manifest import read_manifest
from edgeproof.workspace import Workspace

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
    assert tuple(checks) == manifest.checks


def test_a_manifest_from_a_later_release_says_to_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade edgeproof"):
        read_manifest(tmp_path)
