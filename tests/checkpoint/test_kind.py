"""An embedding model is never taken for a chat model, though its tensors would load as one."""

import shutil

import peft
import pytest
from tokenizers.processors import TemplateProcessing

from edgeproof.errors import InputError
from tests.encoders.sources import save_modules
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
def test_one_that_has_lost_its_modules_is_refused_by_any_sign(folder, sign):
    SIGNS[sign](folder)
    with pytest.raises(InputError, match=f"model is an embedding or ranking model: .*{sign}"):
        checkpoint_of(folder)


def test_a_language_model_with_a_like_sign_is_taken(folder):
    config(use_bidirectional_attention="vision")(with_eos(folder))
    file("README.md", "---\npipeline_tag: text-generation\n---\n")(folder)
    assert checkpoint_of(folder).name == "model"


@pytest.mark.parametrize("marked", [None, "tuned", "model"])
def test_an_adapter_for_embeddings_needs_modules_of_its_own_or_its_bases(folder, tmp_path, marked):
    lora = peft.LoraConfig(target_modules=["q_proj"], task_type="FEATURE_EXTRACTION")
    peft.get_peft_model(tiny_model("qwen2").model, lora).save_pretrained(tmp_path / "tuned")
    edit(tmp_path / "tuned/adapter_config.json", base_model_name_or_path=str(folder))
    if marked:
        save_modules(tmp_path / marked, pooling="lasttoken")
        assert checkpoint_of(tmp_path / "tuned").encoding.pooling == ("lasttoken",)
        return
    with pytest.raises(InputError, match=r"tuned is an embedding.*FEATURE_EXTRACTION"):
        checkpoint_of(tmp_path / "tuned")
