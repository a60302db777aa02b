"""The kind is found from the checkpoint, and what cannot be served is refused at once."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import edgeproof
from edgeproof.config import document
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError
from tests.encoders import sources
from tests.jobs import build, lowered, planned
from tests.vocabularies import checkpoint_of, edit

pytestmark = pytest.mark.in_process


@pytest.fixture
def copy(encoder, tmp_path):
    return lambda *which: shutil.copytree(encoder(*which), tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("embedder", "feature-extraction"),
        ("reranker", "text-ranking"),
        ("classifier", "text-classification"),
        ("tagger", "token-classification"),
    ],
)
def test_the_kind_and_the_limit_are_the_checkpoints(encoder, kind, name):
    plan = planned(encoder("bert", kind), "onnx-q8", context=2048)
    assert (plan.kind, plan.context) == (name, sources.LIMIT)
    assert plan.stages[-3:] == ["parity", "long-context", "runtime"]


@pytest.mark.parametrize("library", [SentenceTransformer, CrossEncoder])
def test_what_sentence_transformers_saves_today(encoder, tmp_path, library):
    kind = "embedder" if library is SentenceTransformer else "reranker"
    model = library(str(encoder("bert", kind)), device="cpu", prompts={"query": "Q: "})
    model.max_seq_length = 32
    model.save(str(tmp_path / "saved"), create_model_card=False)
    manifest = build(tmp_path / "saved", "xnnpack-fp32").manifest
    assert (manifest.status, manifest.context) == ("passed", 32)
    assert manifest.encoding.prompts["query"] == "Q: "


def test_a_bare_encoder_is_pooled_by_its_mean_with_a_warning(copy):
    folder = copy()
    for name in ("modules.json", "config_sentence_transformers.json"):
        (folder / name).unlink()
    checkpoint = checkpoint_of(folder)
    assert (checkpoint.encoding.pooling, checkpoint.encoding.steps) == (("mean",), ())
    assert "the mean of its tokens'" in checkpoint.warnings[0]


def test_settings_with_a_bom_and_older_keys(copy):
    folder = copy()
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    files = {"1_Pooling/config.json": pooling, "sentence_bert_config.json": {"do_lower_case": True}}
    files["modules.json"] = json.loads((folder / "modules.json").read_text())
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, indent=1), "utf-8-sig", newline="\r\n")
    model = edgeproof.load(lowered(folder, "onnx-fp32"))
    assert checkpoint_of(folder).encoding.pooling == ("cls",)
    assert torch.equal(model.embed("THE RIVER"), model.embed("the river"))


def tuned(model, base, folder, task, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type=task, init_lora_weights=False, target_modules="all-linear")
    wrapped = peft.get_peft_model(model, config)
    wrapped.save_pretrained(folder)
    edit(folder / "adapter_config.json", base_model_name_or_path=str(base), **settings)
    return wrapped.eval()


@pytest.mark.parametrize("family", ["bert", "distilbert", "qwen3"])
def test_a_classifiers_adapter_on_an_embedding_model(encoder, tmp_path, family):
    base = encoder(family)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    wrapped = tuned(model, base, tmp_path / "tuned", "SEQ_CLS")
    inputs = AutoTokenizer.from_pretrained(base)("By the river", return_tensors="pt")
    expected = wrapped(**inputs).logits[0].softmax(-1)
    found = edgeproof.load(lowered(tmp_path / "tuned", "onnx-fp32")).classify("By the river")
    scores = {each["label"]: each["score"] for each in found}
    assert [scores[f"LABEL_{at}"] for at in range(5)] == pytest.approx(expected.tolist(), abs=1e-5)


def test_an_embedders_adapter(encoder, tmp_path):
    original = SentenceTransformer(str(encoder()), device="cpu")
    before = original.encode("By the river", convert_to_tensor=True)
    tuned(original[0].auto_model, encoder(), tmp_path / "tuned", "FEATURE_EXTRACTION")
    expected = original.encode("By the river", convert_to_tensor=True)
    found = edgeproof.load(lowered(tmp_path / "tuned", "onnx-fp32")).embed("By the river")
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert before @ found < 0.99


def test_an_adapter_that_did_not_save_all_of_its_head(encoder, tmp_path):
    """DeBERTa's pooler is new in each run, and peft does not save it."""
    base = encoder("deberta-v2")
    model = AutoModelForSequenceClassification.from_pretrained(base)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query_proj"])
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "tuned")
    with pytest.raises(InputError, match=r"lacks 2 tensor.*pooler\.dense.*modules_to_save"):
        lowered(tmp_path / "tuned", "onnx-fp32")


def test_a_head_that_was_never_trained(copy):
    folder = copy()
    edit(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(InputError, match=r"lacks 2 tensor.*classifier"):
        lowered(folder, "onnx-fp32")


def last_module(name):
    def change(folder):
        modules = json.loads((folder / "modules.json").read_text())
        sources.write(folder / "modules.json", [*modules, {"path": "9_X", "type": name}])

    return change


BROKEN = {
    "lacks 1_Pooling/config.json": lambda folder: shutil.rmtree(folder / "1_Pooling"),
    "lacks the weights in 2_Dense": lambda folder: (folder / "2_Dense/model.safetensors").unlink(),
    "has the module custom.Dense": last_module("custom.Dense"),
    "has the activation os.system": lambda folder: edit(
        folder / "2_Dense/config.json", activation_function="os.system"
    ),
    "leaves prompts out": lambda folder: edit(
        folder / "1_Pooling/config.json", include_prompt=False
    ),
    "are not valid": lambda folder: (folder / "modules.json").write_text("{"),
    "its model type is t5": lambda folder: edit(folder / "config.json", model_type="t5"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_source_that_cannot_be_followed(copy, message):
    folder = copy("gemma3_text")
    BROKEN[message](folder)
    with pytest.raises(InputError, match=message):
        checkpoint_of(folder)


@pytest.mark.parametrize(
    ("family", "kind", "recipe", "message"),
    [
        ("bert", "classifier", "gguf-q8", "no endpoint for labels. Use onnx-q8"),
        ("bert", "reranker", "gguf-q4", "no token types.*Use onnx-q4"),
        ("qwen3", "reranker", "gguf-q8", "scoring head"),
        ("mpnet", "embedder", "gguf-q8", "does not have this mpnet"),
        ("deberta-v2", "classifier", "xnnpack-8da8w", "DeBERTa's scores"),
        ("bert", "embedder", "litertlm-q4", "only models that write text"),
        ("bert", "embedder", "awq", "only models that write text"),
        ("bert", "embedder", "onnx-q4f16", "only in fp32"),
        ("bert", "embedder", {"base": "onnx-q4", "vocabulary": 300}, "vocabulary: it is for"),
        ("bert", "embedder", {"base": "onnx-q4", "gates": {"max_kl": 0.1}}, "Its own are min_cos"),
        ("bert", "tagger", {"base": "onnx-q4", "gates": {"min_cosine": 0.5}}, "no such limit"),
    ],
)
def test_planning_refuses_what_does_not_suit(encoder, family, kind, recipe, message):
    with pytest.raises(InputError, match=message):
        planned(encoder(family, kind), recipe)


def test_gguf_has_no_place_for_other_dense_layers(tmp_path):
    source = sources.save(tmp_path / "source", steps=({"out_features": 32},))
    with pytest.raises(InputError, match="only Dense layers like EmbeddingGemma's"):
        planned(source, "gguf-q8")


def test_a_chat_model_has_no_cosine(tiny):
    with pytest.raises(InputError, match=r"gates\.min_cosine: .* writes text"):
        planned(tiny(), gates={"min_cosine": 0.9})


def test_the_manuals_pipeline_is_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs/encoders.md").read_text(encoding="utf-8")
    (tmp_path / "app.yaml").write_text(page.partition("```yaml\n")[2].partition("```")[0])
    jobs = document.read(tmp_path / "app.yaml", Pipeline).jobs()
    assert [job.name for job in jobs] == ["chat", "chat", "search", "search", "mood", "mood"]
