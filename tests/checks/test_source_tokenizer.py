"""A folder's tokenizer and templates are compared with the source's, and each check can fail."""

import json
import shutil

import pytest
from tokenizers import normalizers, processors
from transformers import AutoTokenizer

import edgeproof
from edgeproof.checks.tokenizer import (
    AUTO_IDS,
    IDS,
    REACT_NATIVE,
    SPECIAL,
    TEMPLATES,
    check_tokenizer,
)
from edgeproof.formats.executorch.writing import tokenizer as executorch
from tests.jobs import lowered
from tests.models import TEMPLATE
from tests.vocabularies import (
    checkpoint_of,
    edit,
    shift_ids,
    shipped,
    with_rules,
    with_sentencepiece,
)

pytestmark = pytest.mark.in_process
SETTINGS = "tokenizer_config.json"
TOOL_USE = "{{ tools | tojson }}" + TEMPLATE


def failures(folder, source):
    found = check_tokenizer(folder, checkpoint_of(source)).measurements
    return {each.name: each.detail for each in found if each.status == "failed"}


def settings(**changes):
    return lambda folder: edit(folder / SETTINGS, **changes)


def rules(**changes):
    return lambda folder: with_rules(folder, **changes)


def templates(**named):
    listed = {"default": TEMPLATE, "tool_use": TOOL_USE} | named
    return settings(chat_template=[{"name": n, "template": t} for n, t in listed.items() if t])


def only_if(condition):
    return "{% if " + condition + " %}x{% endif %}" + TEMPLATE


def rename_a_rare_token(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["other"] = model["vocab"].pop("ÿ")
    edit(folder / "tokenizer.json", model=model)


@pytest.fixture
def source(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    templates()(folder)
    return folder


BOTH = [IDS, AUTO_IDS]
FAULTS = {
    "differ on a chat with a question": (shift_ids, BOTH),
    "differ on text that is not in Unicode's": (rules(normalizer=normalizers.NFC()), BOTH),
    "another id or none, as 'ÿ'": (rename_a_rare_token, BOTH),
    "tokenizer.json cannot be read": (lambda f: (f / "tokenizer.json").write_text("{}"), [IDS]),
    "GemmaTokenizer makes no usable": (settings(tokenizer_class="GemmaTokenizer"), [AUTO_IDS]),
    "is given [] for ['<bos>']": (rules(post_processor=processors.ByteLevel()), BOTH),
    "eos_token is '<pad>', not '<eos>'": (settings(eos_token="<pad>"), [SPECIAL]),
    "pad_token is None": (settings(pad_token=...), [SPECIAL]),
    "add_bos_token is false": (settings(add_bos_token=False), [SPECIAL]),
    "'tool_use' is missing": (templates(tool_use=None), [TEMPLATES]),
    "'default' is missing": (settings(chat_template=...), [TEMPLATES]),
    "'tool_use', with tools": (templates(tool_use="{{ tools or 'null' }}" + TEMPLATE), [TEMPLATES]),
    "with several turns": (templates(default=only_if("messages[2]")), [TEMPLATES]),
    "with a system message": (templates(default=only_if("messages[3]")), [TEMPLATES]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named(source, tmp_path, cause):
    folder = shipped(source, tmp_path / "out").path.parent
    damage, names = FAULTS[cause]
    damage(folder)
    found = failures(folder, source)
    assert list(found) == names
    assert cause in found[names[0]]


def test_both_copies_of_a_template_are_checked(tiny, tmp_path):
    folder = shipped(tiny(), tmp_path / "out").path.parent
    assert not failures(folder, tiny())
    edit(folder / SETTINGS, chat_template="<bos>" + TEMPLATE)
    assert f"in {SETTINGS}" in failures(folder, tiny())[TEMPLATES]
    edit(folder / SETTINGS, chat_template=TEMPLATE)
    (folder / "chat_template.jinja").write_text("<bos>" + TEMPLATE)
    assert "gives ['<bos>', '<start_of_turn>'" in failures(folder, tiny())[TEMPLATES]


def test_a_phones_folder_needs_a_template_for_react_native(source, tmp_path):
    tokenizer = shipped(source, tmp_path / "out")
    (tmp_path / "out/model.pte").touch()
    assert list(failures(tmp_path / "out", source)) == [REACT_NATIVE]
    executorch.write_for_runner(tokenizer, tmp_path / "out")
    assert not failures(tmp_path / "out", source)


def test_a_fault_in_the_rewriting_for_executorch(tiny, tmp_path, monkeypatch):
    source = with_sentencepiece(tiny("llama"), tmp_path / "model")
    tokenizer, restated = shipped(source, tmp_path / "out"), executorch.restated
    monkeypatch.setattr(executorch, "restated", lambda file, _: restated(file, chats=False))
    executorch.write_for_runner(tokenizer, tmp_path / "out")
    (tmp_path / "out/model.pte").touch()
    assert "a chat with a question (['▁', " in failures(tmp_path / "out", source)[IDS]


def test_what_is_absent_is_not_applicable(tiny, tmp_path):
    def statuses():
        return [m.status for m in check_tokenizer(tmp_path, checkpoint_of(tiny())).measurements]

    assert statuses() == ["not applicable"]
    shutil.copy(tiny() / "tokenizer.json", tmp_path)
    assert statuses() == ["passed", "not applicable", "not applicable"]


@pytest.mark.parametrize("saved_again", [False, True])
def test_either_reading_of_the_source_passes(tiny, tmp_path, saved_again):
    """transformers loads every Qwen 2 with its own rules, whatever tokenizer.json says."""
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "copy")
    if saved_again:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    found = check_tokenizer(folder, checkpoint_of(tiny("qwen2"))).measurements
    assert {each.status for each in found} == {"passed"}
    assert ("those of the source's AutoTokenizer" in found[0].detail) == saved_again


def other_template(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("\n", " "))


@pytest.mark.parametrize(
    ("recipe", "damages", "reason"),
    [
        (
            {"base": "awq", "methods": [], "bits_per_weight": 9, "calibration_tokens": 512},
            [shift_ids],
            IDS,
        ),
        ("onnx-fp32", [shift_ids], IDS),
        ("xnnpack-fp32", [other_template, settings(eos_token="<pad>")], SPECIAL),
    ],
    ids=["awq", "onnx", "pte"],
)
def test_verify_fails_a_folder_with_no_manifest(
    tiny, tmp_path, monkeypatch, recipe, damages, reason
):
    monkeypatch.setenv("EDGEPROOF_NODE", "none")
    folder = shutil.copytree(lowered(tiny(), recipe), tmp_path / "copy")
    for damage in damages:
        damage(folder)
    result = edgeproof.verify(folder, tiny(), context=128)
    assert result.status == "failed"
    assert result.reason.startswith(f"runtime: {reason}")
