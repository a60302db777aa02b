"""An embedding model is never taken for a chat model, though its tensors would load as one."""

import shutil

import peft
import pytest
from tokenizers.processors import TemplateProcessing

from edgeproof.errors import InputError
from tests.models import EOS, tiny_model
from tests.vocabularies import checkpoint_of, edit, with_rules


def file(name, text):
    return lambda folder: (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")


def config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def with_eos(folder):
    closing = TemplateProcessing("$A <eos>", special_tokens=[("<eos>", EOS)])
    return with_rules(folder, post_processor=closing)


SIGNS = {
    "modules.json": file("modules.json", "[]"),
    "config_sentence_transformers.json": file("config_sentence_transformers.json", "{}"),
    "pipeline_tag sentence-similarity": file(
        "README.md", "---\npipeline_tag: sentence-similarity\n---\n"
    ),
    "library_name": file("README.md", "---\nlibrary_name: sentence-transformers\n---\n"),
    "use_bidirectional_attention": config(use_bidirectional_attention=True),
    "is_causal": config(is_causal=False),
    "no head": lambda folder: config(architectures=["Qwen2Model"])(with_eos(folder)),
}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("qwen2"), tmp_path / "model")


@pytest.mark.parametrize("sign", SIGNS)
def test_it_is_refused_by_any_sign(folder, sign):
    SIGNS[sign](folder)
    with pytest.raises(InputError, match=f"model is an embedding or ranking model: .*{sign}"):
        checkpoint_of(folder)


def test_a_language_model_with_a_like_sign_is_taken(folder):
    config(use_bidirectional_attention="vision")(with_eos(folder))
    file("README.md", "---\npipeline_tag: text-generation\n---\n")(folder)
    assert checkpoint_of(folder).name == "model"


@pytest.mark.parametrize(
    ("task", "marked", "cause"),
    [
        ("FEATURE_EXTRACTION", None, "tuned is an embedding.*FEATURE_EXTRACTION"),
        (None, "tuned", "tuned is an embedding.*modules.json"),
        (None, "model", "model is an embedding.*modules.json"),
    ],
)
def test_an_adapter_for_embeddings_or_on_an_embedding_model(folder, tmp_path, task, marked, cause):
    lora = peft.LoraConfig(target_modules=["q_proj"], task_type=task)
    peft.get_peft_model(tiny_model("qwen2").model, lora).save_pretrained(tmp_path / "tuned")
    edit(tmp_path / "tuned/adapter_config.json", base_model_name_or_path=str(folder))
    if marked:
        SIGNS["modules.json"](tmp_path / marked)
    with pytest.raises(InputError, match=cause):
        checkpoint_of(tmp_path / "tuned")
