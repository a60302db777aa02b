"""Several ONNX dtypes or GGUF types in one place."""

import hashlib
import json
from pathlib import Path

import pytest

from edgeproof.config.target import Target
from edgeproof.errors import PublishError
from edgeproof.publish.release import publish, rollback
from edgeproof.records.manifest import File, read_manifest
from tests.artifacts import artifact, contents, holds, manifest

TRIMMED = {"vocabulary": 300, "size_mb": 0.001}


def models_in(files):
    return {name: content for name, content in files.items() if name.startswith("onnx/")}


def models_of(*folders):
    return {name: c for folder in folders for name, c in models_in(contents(folder)).items()}


def test_dtypes_share_one_folder_and_keep_their_manifests(site, make):
    made = {recipe: make(recipe) for recipe in ("onnx-q8", "onnx-q4", "onnx-q4f16")}
    (location,) = {publish(folder, site.target).location for folder in made.values()}
    files = site.files(location)
    assert models_in(files) == models_of(*made.values())
    assert json.loads(files["config.json"])["transformers.js_config"] == {
        "use_external_data_format": {
            "model_quantized.onnx": 1,
            "model_q4.onnx": 1,
            "model_q4f16.onnx": 1,
        }
    }
    for recipe, folder in made.items():
        assert files[f"manifests/{recipe}/manifest.json"] == (folder / "manifest.json").read_bytes()
        assert f"(manifests/{recipe}/README.md)" in files["README.md"].decode()
        assert not publish(folder, site.target).uploaded
    manifest = json.loads(files["manifest.json"])
    assert manifest["recipe"]["name"] == "onnx-q8"
    for name, file in manifest["files"].items():
        assert hashlib.sha256(files[name]).hexdigest() == file["sha256"]


def test_gguf_types_share_a_place_and_the_first_keeps_the_modelfile(site, make):
    (location,) = {publish(make(each), site.target).location for each in ("gguf-q4", "gguf-q8")}
    files = site.files(location)
    assert files.keys() >= {"tiny-Q4_0.gguf", "tiny-Q8_0.gguf"}
    assert files["Modelfile"] == b"FROM ./tiny-Q4_0.gguf\n"
    assert files["manifests/gguf-q8/Modelfile"] == b"FROM ./tiny-Q8_0.gguf\n"


def test_gguf_and_onnx_share_the_root_of_a_repo(hub, make):
    for recipe in ("gguf-q4", "onnx-q4", "gguf-q8"):
        files = hub.files(publish(make(recipe), hub.target).location)
    assert files.keys() >= {"tiny-Q4_0.gguf", "tiny-Q8_0.gguf", "onnx/model_q4.onnx"}
    assert "transformers.js_config" in json.loads(files["config.json"])
    assert (b"llama-cli" in files["README.md"], b"pipeline(" in files["README.md"]) == (True, True)


def test_one_dtype_is_replaced_and_rolled_back_alone(site, make):
    q4, q8, newer = make("onnx-q4"), make("onnx-q8"), make("onnx-q4", build=1)
    for folder in (q4, newer, q8):
        location = publish(folder, site.target).location
    assert models_in(site.files(location)) == models_of(newer, q8)
    rollback(site.target, "onnx-q4")
    assert models_in(site.files(location)) == models_of(q4, q8)


def test_dtypes_of_other_weights_are_removed_aloud_and_come_back(site, make, caplog):
    for recipe in ("onnx-q4", "onnx-q8"):
        location = publish(make(recipe), site.target).location
    before = site.files(location)
    published = publish(retrained := make("onnx-q4", weights=1), site.target)
    assert (published.recipes, published.removed) == (("onnx-q4",), ("onnx-q8",))
    assert "no longer holds onnx-q8" in caplog.text
    assert holds(site.files(location), retrained)
    assert models_in(site.files(location)) == models_of(retrained)
    assert not [name for name in site.files(location) if name.startswith("manifests/")]

    publish(make("onnx-q8", weights=1), site.target)
    rollback(site.target, "onnx-q8")
    after = site.files(location)
    assert after.keys() == before.keys()
    assert [name for name in after if after[name] != before[name]] in ([], ["release.json"])


def test_a_removed_dtype_still_sets_the_bar_for_regressions(folder, make):
    target = folder.target.but(max_regression=0.1)
    for made in (make("onnx-q4"), make("onnx-q8"), make("onnx-q4", weights=1)):
        publish(made, target)
    with pytest.raises(PublishError, match=r"KL is 0\.04"):
        publish(make("onnx-q8", weights=1, kl=0.04), target)


def test_a_damaged_dtype_is_not_carried_into_the_next_release(site, make):
    location = publish(make("onnx-q4"), site.target).location
    site.put(location, "onnx/model_q4.onnx", b"damaged")
    assert publish(q8 := make("onnx-q8"), site.target).removed == ("onnx-q4",)
    assert models_in(site.files(location)) == models_of(q8)


def test_a_published_folder_can_be_published_onward(site, make, tmp_path):
    staging = Target(to=str(tmp_path / "staging"))
    for recipe in ("onnx-q4", "onnx-q8"):
        first = Path(publish(make(recipe), staging).location)
    onward = publish(first, site.target)
    assert onward.recipes == ("onnx-q4", "onnx-q8")
    (first / "release.json").unlink()  # It has the date.
    assert holds(site.files(onward.location), first)


def test_dtypes_that_publish_their_reports_stay_together(folder, tmp_path):
    for recipe in ("onnx-q8", "onnx-q4"):
        (made := tmp_path / recipe).mkdir()
        (made / "report.html").write_text(recipe)
        published = publish(artifact(made, recipe), folder.target)
    assert published.recipes == ("onnx-q8", "onnx-q4")
    files = folder.files(published.location)
    assert (files["report.html"], files["manifests/onnx-q4/report.html"]) == (
        b"onnx-q8",
        b"onnx-q4",
    )


def respelt(folder, recipe, digests=(), text="{}", **changes):
    """An artifact of the usual weights, with other bytes in the files that we write."""
    source = manifest().source
    made = artifact(folder, recipe, source=source.but(digests=source.digests | dict(digests)))
    described = read_manifest(made).but(**changes)
    for name in ("tokenizer.json", "tokenizer_config.json", "template"):
        (made / name).write_text(text)
        file = File(sha256=hashlib.sha256(text.encode()).hexdigest(), size=len(text))
        described = described.but(files=described.files | {name: file})
    described.write(made / "manifest.json")
    return made


@pytest.mark.parametrize("recipes", [("onnx-fp32", "onnx-q8"), ("gguf-q4", "gguf-q8")])
def test_variants_of_one_source_stay_together_however_we_spell_its_files(folder, tmp_path, recipes):
    old = respelt(tmp_path / "old", recipes[0], text="{ }")
    new = respelt(tmp_path / "new", recipes[1], {"merges.txt": "1", "README.md": "2"})
    publish(old, folder.target)
    published = publish(new, folder.target)
    assert (published.recipes, published.removed) == (recipes, ())
    files = folder.files(published.location)
    assert files["tokenizer_config.json"] == b"{ }"
    assert files[f"manifests/{recipes[1]}/tokenizer_config.json"] == b"{}"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"digests": {"chat_template.jinja": "1"}}),
        ({"digests": {"merges.txt": "1"}}, {"digests": {"merges.txt": "2"}}),
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({}, {"metrics": TRIMMED}),
        ({"metrics": TRIMMED}, {"metrics": TRIMMED, "text": "[]"}),
    ],
)
def test_variants_with_other_ids_or_prompts_do_not(folder, tmp_path, before, after):
    publish(respelt(tmp_path / "old", "onnx-q4", **before), folder.target)
    assert publish(respelt(tmp_path / "new", "onnx-q8", **after), folder.target).removed
