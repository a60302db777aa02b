"""`verify` on a folder that edgeproof made."""

import json
import shutil

import pytest

import edgeproof
from edgeproof.errors import InputError
from edgeproof.stages.records import EVIDENCE
from edgeproof.workspace import Workspace
from tests.flows.adapters import adapter_without_its_base
from tests.jobs import build

pytestmark = pytest.mark.in_process


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    adapter, base = adapter_without_its_base(tmp_path_factory.mktemp("tuned"))
    rounded = {"base": "xnnpack-8da8w", "methods": []}
    return build({"model": str(adapter), "base": str(base)}, rounded).folder, adapter, base


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "copy")


@pytest.fixture
def verify(made, folder):
    return lambda **options: edgeproof.verify(folder, made[1], base=made[2], **options)


def test_an_adapter_needs_its_base(made, verify):
    with pytest.raises(InputError, match="base"):
        edgeproof.verify(*made[:2])
    assert verify().status == "passed"


def test_a_budget_takes_the_place_of_the_manifests_limits(verify):
    result = verify(budget="fp32")
    assert (result.status, result.reason.startswith("parity: mean KL")) == ("failed", True)
    assert "1e-05" in result.reason


def test_an_edited_card_changes_nothing(verify, folder):
    before = verify()
    (folder / "README.md").write_text("Better than ever")
    assert verify() == before.but(cached=True)


@pytest.mark.parametrize("change", ["edited", "renamed"])
def test_a_change_to_any_file_that_the_runtime_reads_is_checked_anew(verify, folder, change):
    path = folder / "generation_config.json"
    verify()
    if change == "edited":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"top_k": 7}))
    else:
        path.rename(path.with_name("generation_config.old.json"))
    assert len(parities_made_by(verify)) == 1


def test_force_checks_again(verify):
    verify()
    assert not parities_made_by(verify)
    assert len(parities_made_by(verify, force=True)) == 1


def parities_made_by(verify, **options):
    """It is stopped after that first check."""

    def stop(model, recipe, step):
        if step == "long-context":
            raise KeyboardInterrupt

    def written():
        found = Workspace.open().folder("stages/parity").glob(f"*/{EVIDENCE}")
        return {(path, path.stat().st_mtime_ns) for path in found}

    before = written()
    with pytest.raises(KeyboardInterrupt):
        verify(progress=stop, **options)
    return written() - before
