"""A file through the stages, and others' files through `verify` and `compare`."""

import json
import shutil

import pytest

import edgeproof
from edgeproof.formats.locate import locate
from tests.formats.gguf.files import changed, exported, written
from tests.jobs import build
from tests.models import TEMPLATE, save, tiny_model

pytestmark = pytest.mark.in_process

DONE = TEMPLATE.replace("<end_of_turn>", "<pad>")
"""It ends a turn with a token that llama.cpp does not know by its text."""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    from peft import LoraConfig, get_peft_model

    root = tmp_path_factory.mktemp("gguf")
    model = tiny_model("gemma3", query_pre_attn_scalar=16)
    base = save(model, root / "base", DONE)
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    get_peft_model(model, lora).save_pretrained(adapter := root / "tuned")
    task = root / "task.jsonl"
    task.write_text(json.dumps({"prompt": "Name a river."}))
    outcome = build({"model": str(adapter), "base": str(base)}, "gguf-q8", task=str(task))
    return outcome, adapter, base


def test_an_adapter_passes_every_gate_in_llama_cpp(made):
    manifest, folder = made[0].manifest, made[0].folder
    assert manifest.status == "passed", manifest.reason
    passed = {check.name for check in manifest.checks if check.status == "passed"}
    assert passed >= {
        "KL after the window",
        "largest logit change after going back in a conversation",
        "llama.cpp renders chats as the source does",
        "stop tokens",
    }
    assert manifest.task.rows == 1
    assert manifest.files.keys() >= {"tuned-Q8_0.gguf", "Modelfile", "template", "params"}
    assert "llama-cli -m tuned-Q8_0.gguf -c 128" in (folder / "README.md").read_text()


def test_verify_fails_a_bare_file_of_other_weights_that_never_stops(made, tmp_path):
    _, adapter, base = made
    whole = written(exported(base, tmp_path / "work"))
    (tmp_path / "downloads").mkdir()
    file = changed(whole, tmp_path / "downloads/Tuned.F16.GGUF", ggml__eot_token_id=None)
    result = edgeproof.verify(file, adapter, base=base, budget="8bit", context=128)
    assert result.reason.startswith("parity: mean KL")
    assert "which fails long-context too; generation: stop tokens" in result.reason
    assert "it does not stop at token 0 (<pad>)" in result.report.read_text().replace(
        "&lt;pad&gt;", "<pad>"
    )


def test_a_bare_file_is_compared_with_a_folder(made, tmp_path):
    (task := tmp_path / "task.txt").write_text("Name a river.")
    bare = shutil.copy(locate(made[0].folder)[1], tmp_path)
    compared = edgeproof.compare(made[0].folder, bare, task=task)
    assert (compared.rows, compared.agreement) == (1, 1)
    assert (compared.first.metrics["kl"] > 0, compared.second.metrics["kl"]) == (True, None)


def test_shards_are_one_model_and_a_vision_tower_is_none(tmp_path):
    shards = [tmp_path / f"big-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    for file in (*shards, tmp_path / "mmproj-big-F16.gguf"):
        file.write_bytes(b"GGUF")
    traits, file = locate(tmp_path)
    assert (file, traits.model_bytes(file)) == (shards[0], 8)


def test_a_model_may_be_named_like_a_vision_tower(tmp_path):
    (file := tmp_path / "my-mmproj-test-Q8_0.gguf").write_bytes(b"GGUF")
    assert locate(tmp_path)[1] == file
