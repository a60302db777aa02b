"""`load`, `chat` and its page hold a folder to its manifest."""

import re
import shutil

import pytest

import edgeproof
from edgeproof.cli.chat import in_browser, in_terminal
from edgeproof.errors import InputError
from edgeproof.formats.intact import intact_manifest
from tests.artifacts import MODEL_FILES, artifact


def half_zeros(path):
    content = path.read_bytes()
    half = len(content) // 2
    path.write_bytes(content[:half] + bytes(len(content) - half))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:10])


DAMAGES = {
    half_zeros: "is damaged: its SHA-256",
    cut_short: "is damaged: it has 10 bytes",
    lambda path: path.unlink(): "is missing",
}


@pytest.mark.parametrize(("damage", "fault"), DAMAGES.items())
@pytest.mark.parametrize("name", ["onnx/model_q4.onnx_data", "tokenizer.json"])
def test_every_way_in_names_the_damaged_file(tmp_path, damage, fault, name):
    folder = artifact(tmp_path, "onnx-q4")
    damage(folder / name)
    message = re.escape(f"{folder / name} {fault}")
    with pytest.raises(InputError, match=message):
        edgeproof.load(folder / "onnx/model_q4.onnx")
    with pytest.raises(InputError, match=message):
        in_terminal(folder, None, "Hi", None, 1)
    with pytest.raises(InputError, match=message):
        in_browser(folder, None)


@pytest.mark.parametrize("recipe", ["xnnpack-8da8w", "pt2", "gguf-q4"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_no_runtime_is_given_damaged_weights(tmp_path, recipe, damage):
    folder = artifact(tmp_path, recipe)
    damage(folder / MODEL_FILES[recipe])
    with pytest.raises(InputError, match=rf"{MODEL_FILES[recipe]}.* Copy or convert"):
        edgeproof.load(folder)


def test_what_no_runtime_reads_is_its_owners_to_change(tmp_path):
    folder = artifact(tmp_path, "gguf-q4")
    (folder / "README.md").write_text("Mine.")
    (folder / "Modelfile").write_text("FROM elsewhere")
    (folder / "LICENSE").unlink()
    assert intact_manifest(folder / MODEL_FILES["gguf-q4"], folder).name == "tiny"
    other = shutil.copy(folder / MODEL_FILES["gguf-q4"], folder / "other.gguf")
    assert intact_manifest(other, folder) is None


def test_each_variant_of_a_shared_folder_is_held_to_its_own_manifest(tmp_path):
    for recipe, context in (("onnx-q8", 256), ("onnx-q4", 512)):
        made = artifact(tmp_path / recipe, recipe, context=context)
        edgeproof.publish_folder(made, tmp_path / "out")
    folder = tmp_path / "out/tiny/onnx"
    eight, four = (folder / MODEL_FILES[recipe] for recipe in ("onnx-q8", "onnx-q4"))
    assert [intact_manifest(file, folder).context for file in (eight, four)] == [256, 512]

    half_zeros(four)
    assert intact_manifest(eight, folder)
    with pytest.raises(InputError, match=r"model_q4\.onnx is damaged"):
        intact_manifest(four, folder)
    cut_short(folder / "config.json")
    with pytest.raises(InputError, match=r"config\.json is damaged"):
        intact_manifest(eight, folder)
