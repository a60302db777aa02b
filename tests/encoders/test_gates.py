"""Good files pass in their real runtimes, and each fault of public files fails a gate."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest
import torch
from edgeproof_llama import gguf
from markdown_it import MarkdownIt

import edgeproof
from edgeproof.checkpoint.encoder import Dense
from edgeproof.encoders import forward
from edgeproof.formats.executorch.encoder.method import EncoderMethod
from edgeproof.formats.onnx.encoder.graph import EncoderGraph
from edgeproof.formats.onnx.encoder.products import Products
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.programs import find_node
from edgeproof.stages.execute import run_stage
from edgeproof.stages.judging import verdict_on
from edgeproof.workspace import Workspace
from tests.encoders import sources
from tests.jobs import build, lowered, planned
from tests.vocabularies import edit

pytestmark = pytest.mark.in_process
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""A random one scores all documents within 0.02, so that their order at 8 bits is partly chance."""


def blocks(folder, language):
    tokens = MarkdownIt().parse((folder / "README.md").read_text(encoding="utf-8"))
    return [each.content for each in tokens if each.type == "fence" and each.info == language]


def without_programs(source, recipe, **settings):
    """The verdict of every gate but the runtime's, which starts other programs."""
    plan = planned(source, recipe, **settings)
    stages = [stage for stage in plan.stages if stage != "runtime"]
    return verdict_on(plan, [run_stage(stage, plan, Workspace.open()) for stage in stages]).manifest


def failed(manifest):
    return [check.name for check in manifest.checks if check.status == "failed"]


@pytest.mark.parametrize(
    ("family", "kind", "recipe"),
    [
        ("gemma3_text", "embedder", "onnx-q8"),
        ("trained", "reranker", "onnx-q8"),
        ("qwen3", "classifier", "onnx-fp32"),
        ("deberta-v2", "tagger", "onnx-fp32"),
    ],
)
def test_transformers_js_gives_the_originals_results(encoder, tmp_path, family, kind, recipe):
    made = build(RERANKER if family == "trained" else encoder(family, kind), recipe)
    assert made.manifest.reason is None
    passed = {check.name for check in made.manifest.checks if check.status == "passed"}
    assert {"node: loads and runs", "browser: loads and runs"} <= passed

    (code,) = blocks(made.folder, "js")
    (tmp_path / "node_modules").symlink_to(
        javascript.install(Workspace.open().folder("tools")) / "node_modules"
    )
    (tmp_path / "card.mjs").write_text(f"const MODEL = {json.dumps(str(made.folder))};\n{code}")
    said = subprocess.run(
        [find_node(), tmp_path / "card.mjs"], capture_output=True, text=True, check=True
    )
    assert any(character.isdigit() for character in said.stdout)


@pytest.mark.parametrize(
    ("family", "recipe"), [("bert", "gguf-q8"), ("gemma3_text", "gguf-f16"), ("qwen3", "gguf-f16")]
)
def test_llama_server_and_ollama_give_the_originals_vectors(encoder, family, recipe):
    made = build(encoder(family), recipe, gates={"require": ["ollama"]})
    assert made.manifest.reason is None
    assert "Ollama: worst cosine in other scripts" in {check.name for check in made.manifest.checks}
    assert '"Find: What causes tides?"' in blocks(made.folder, "sh")[1]


def test_a_cased_vocabulary_is_not_given_to_ollama(encoder):
    made = build(encoder("distilbert"), "gguf-f16")
    assert (made.manifest.reason, "Modelfile" in made.manifest.files) == (None, False)


def test_llama_server_reranks(encoder):
    manifest = build(encoder("roberta", "reranker"), "gguf-f16").manifest
    assert (manifest.reason, manifest.metrics["rank_agreement"]) == (
        None,
        pytest.approx(1, abs=0.02),
    )


@pytest.mark.parametrize(
    ("family", "kind"),
    [("mpnet", "embedder"), ("xlm-roberta", "tagger"), ("modernbert", "classifier")],
)
def test_executorch_and_its_own_tokenizer(encoder, family, kind):
    made = build(encoder(family, kind), "xnnpack-fp32")
    assert made.manifest.reason is None
    assert any(check.name.startswith("cut at its end") for check in made.manifest.checks)


def test_the_cards_python_gives_what_load_does(encoder):
    made = build(encoder("mpnet"), "xnnpack-fp32")
    (code,) = blocks(made.folder, "python")
    said = subprocess.run(
        [sys.executable, "-c", code], cwd=made.folder, capture_output=True, check=True
    )
    expected = edgeproof.load(made.folder).embed("What causes tides?", "query")
    assert json.loads(said.stdout) == pytest.approx(expected.tolist(), abs=1e-6)
    card = (made.folder / "README.md").read_text(encoding="utf-8")
    assert "pipeline_tag: feature-extraction" in card
    assert "It can search an index that the original built" in card
    assert "mean cosine" in made.report.read_text(encoding="utf-8")


@pytest.mark.parametrize("base", ["onnx-q4", "xnnpack-8da4w", "gguf-q4"])
def test_4_bits_quantise_the_table_too_and_beat_plain_rounding(
    encoder, base, workspace, monkeypatch
):
    monkeypatch.setattr("edgeproof.formats.executorch.encoder.format.accept", lambda export: None)
    narrow = {"base": base, "max_size": None, "calibration_tokens": 2048}
    fitted, plain = (
        without_programs(encoder("roberta"), narrow | keys, gates={"min_cosine": 0.5})
        for keys in ({}, {"methods": []})
    )
    assert fitted.quantization.sizes_mb["embedding"] < 640 * 64 * 1.1e-6
    assert fitted.quantization.bits_per_weight < 6
    assert fitted.metrics["cosine_error"] < 0.8 * plain.metrics["cosine_error"]


def test_unsigned_weights_give_the_same_vectors_where_signed_ones_saturate(
    encoder, workspace, monkeypatch, tmp_path
):
    signed = edgeproof.load(shutil.copytree(lowered(encoder(), "onnx-q8"), tmp_path / "signed"))
    workspace.discard("lower", planned(encoder(), "onnx-q8").stage_keys["lower"])
    monkeypatch.setattr(Products, "_saturates", property(lambda self: self.b.op("Less", 0, 1)))
    unsigned = edgeproof.load(lowered(encoder(), "onnx-q8"))
    torch.testing.assert_close(unsigned.embed("By the river"), signed.embed("By the river"))


def lose_dense_layers(patch):
    step = forward._step
    patch.setattr(
        forward,
        "_step",
        lambda ops, x, each, width: x if isinstance(each, Dense) else step(ops, x, each, 64),
    )


def pool_otherwise(patch):
    patch.setattr(forward.Program, "pooling", ("cls",))


def lose_the_normalising(patch):
    patch.setattr(forward, "_step", lambda ops, x, each, width: x)


def ignore_the_mask(patch):
    patch.setattr(EncoderGraph, "_padding", "")
    bias = EncoderMethod._new_bias
    patch.setattr(
        EncoderMethod,
        "_new_bias",
        lambda self, *more: self.mul(bias(self, *more), self.constant(torch.zeros(1))),
    )


@pytest.mark.parametrize("recipe", ["onnx-fp32", "xnnpack-fp32"])
@pytest.mark.parametrize(
    ("family", "fault", "check"),
    [
        ("gemma3_text", lose_dense_layers, "mean cosine"),
        ("roberta", pool_otherwise, "mean cosine"),
        ("roberta", lose_the_normalising, "its outputs"),
        ("roberta", ignore_the_mask, "mean cosine in a padded batch"),
    ],
)
def test_a_writers_fault_fails(encoder, workspace, monkeypatch, recipe, family, fault, check):
    monkeypatch.setattr("edgeproof.formats.executorch.encoder.format.accept", lambda export: None)
    fault(monkeypatch)
    assert failed(without_programs(encoder(family), recipe))[0] == check


def test_a_lost_prompt_fails(encoder, tmp_path):
    folder = shutil.copytree(lowered(encoder(), "gguf-f16"), tmp_path / "file")
    edit(folder / "encoding.json", prompts={})
    result = edgeproof.verify(folder, encoder(), budget="8bit", waive="ollama")
    assert result.reason.startswith("parity: its prompts: they are {}")
    assert result.metrics["cosine"] < 0.999


def test_swapped_labels_fail_by_name_and_in_the_pipeline(encoder, tmp_path):
    source = encoder("qwen3", "classifier")
    folder = shutil.copytree(lowered(source, "onnx-fp32"), tmp_path / "file")
    edit(folder / "config.json", id2label=dict(enumerate(reversed(sources.LABELS))))
    result = edgeproof.verify(folder, source, waive="browser")
    assert result.reason.startswith("parity: its labels' names: they are ['B-LOC'")
    assert "runtime: node: mean KL is" in result.reason


@pytest.fixture
def huge_gemma(tmp_path):
    model = sources.tiny_encoder("gemma3_text", "embedder")
    model.layers[0].mlp.up_proj.weight.data *= 1000
    model.layers[0].mlp.gate_proj.weight.data *= 1000
    return sources.embedding_gemma(tmp_path / "source", model)


def test_gguf_keeps_in_fp32_a_matrix_whose_input_would_overflow(huge_gemma):
    (file,) = lowered(huge_gemma, "gguf-f16").glob("*.gguf")
    types = {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    assert [types[f"blk.{at}.ffn_down.weight"] for at in (0, 1)] == ["F32", "F16"]


def test_activations_that_overflow_fp16_fail(huge_gemma, workspace, monkeypatch):
    project = EncoderGraph.project

    def in_fp16(self, x, *layers):
        return project(self, self.b.cast(self.b.cast(x, torch.float16), torch.float32), *layers)

    monkeypatch.setattr(EncoderGraph, "project", in_fp16)
    assert "not finite, as where fp16 overflows" in without_programs(huge_gemma, "onnx-fp32").reason


def test_a_file_that_keeps_a_cut_texts_last_word_fails_in_node(encoder, tmp_path):
    """Transformers.js cuts off the token that a decoder pools, as it does in other tools' files."""
    folder = shutil.copytree(lowered(encoder("qwen3"), "onnx-fp32"), tmp_path / "file")
    model = onnx.load(folder / "onnx/model.onnx", load_external_data=False)
    closing = next(node for node in model.graph.node if node.input[2:] == ["input_ids"])
    closing.input[1] = "input_ids"
    onnx.save(model, folder / "onnx/model.onnx")
    reason = edgeproof.verify(folder, encoder("qwen3"), waive="browser").reason
    assert reason.startswith("runtime: node: mean cosine")
