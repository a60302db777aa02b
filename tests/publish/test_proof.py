"""A manifest's word that it passed is not enough."""

import json
from pathlib import Path

import pytest

from edgeproof.errors import PublishError
from edgeproof.publish.release import publish
from edgeproof.records.manifest import Check, read_manifest
from tests.artifacts import MODEL_FILES, manifest

FIRST_RELEASE = Path(__file__).parents[1] / "compatibility" / "version-1"
CHECKS = manifest().checks


def also(**keys):
    return (*CHECKS, Check(gate="parity", status="passed", **keys))


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ((), "no check of the parity gate passed"),
        ([c for c in CHECKS if c.gate != "runtime"], "no check of the runtime gate passed"),
        (also(name="KL", value=0.3, limit=0.2, key="max_kl"), "KL is 0.3 against a limit of 0.2"),
        (also(name="same", value=0.5, limit=0.9, key="min_top1"), "same is 0.5"),
        (also(name="KL", value=None, limit=0.2, key="max_kl"), "KL is not a number"),
        (also(name="top-1 agreement", value=0.5, limit=0.9), "agreement is 0.5"),
        (also(name="mean KL", value=0.3, limit=0.2), "KL is 0.3"),
    ],
)
def test_its_checks_must_bear_it_out(folder, make, checks, message):
    with pytest.raises(PublishError, match=f"says passed, but .*{message}"):
        publish(make(checks=checks), folder.target)
    assert not Path(folder.target.to).exists()


def unlist(made, name):
    described = json.loads((made / "manifest.json").read_text())
    del described["files"][name]
    (made / "manifest.json").write_text(json.dumps(described))


@pytest.mark.parametrize("recipe", ["xnnpack-8da8w", "pt2", "onnx-q4", "awq"])
def test_it_must_list_a_model(folder, make, recipe):
    unlist(made := make(recipe), MODEL_FILES[recipe])
    with pytest.raises(PublishError, match="lists no model file"):
        publish(made, folder.target)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("onnx/model_q4.onnx_data", "lists 4,096 bytes of a model that had 8,192"),
        ("tokenizer.json", "does not list tokenizer.json"),
        ("config.json", "does not list config.json"),
    ],
)
def test_it_must_list_what_the_model_needs(folder, make, name, message):
    unlist(made := make("onnx-q4"), name)
    (made / name).unlink()
    with pytest.raises(PublishError, match=message):
        publish(made, folder.target)


def test_it_must_list_the_template_that_is_there(folder, make):
    ((made := make()) / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(PublishError, match=r"does not list chat_template\.jinja"):
        publish(made, folder.target)


def test_the_first_release_s_checks_are_enough(folder, make):
    stored = read_manifest(FIRST_RELEASE).checks
    least = [
        Check(gate="runtime", name=name, status="passed", value=9, limit=0.5)
        for name in ("fp16 headroom", *(c.name for c in stored if "probability" in c.name))
    ]
    assert publish(make(checks=(*stored, *least)), folder.target, force=True).uploaded
