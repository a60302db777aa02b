"""Each family and kind, in each runtime that takes it, beside the original in its own library."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

import edgeproof
from edgeproof.checkpoint.kind import DECODERS, ENCODERS
from edgeproof.checks.probes import passage
from tests.encoders import sources
from tests.jobs import lowered

pytestmark = pytest.mark.in_process

TEXTS = ["Hi", "The café by the river opens at 7.", passage("prose")]
IN_GGUF = (
    "bert",
    "distilbert",
    "roberta",
    "xlm-roberta",
    "modernbert",
    "gemma3_text",
    "qwen2",
    "qwen3",
    "llama",
)
HEADS = [
    (family, "classifier")
    for family in sources.FAMILIES
    if family not in ("camembert", "qwen2", "mistral")
]
HEADS += [(family, "tagger") for family in ("bert", "modernbert", "deberta-v2", "qwen3")]


@pytest.fixture(autouse=True)
def source_tokenizer(monkeypatch, workspace):
    """Restating one for ExecuTorch takes seconds, and has tests of its own."""
    monkeypatch.setattr("edgeproof.formats.executorch.encoder.format.accept", lambda export: None)
    monkeypatch.setattr(
        "edgeproof.formats.executorch.encoder.format.write_for_runner", lambda *_: None
    )


def exact_files(source, family):
    recipes = ["onnx-fp32", "xnnpack-fp32"][: 1 if family == "deberta-v2" else 2]
    return [edgeproof.load(lowered(source, recipe)) for recipe in recipes]


def assert_embeds_alike(source, files, tolerance=2e-5):
    original = SentenceTransformer(str(source), device="cpu")
    methods = {
        "query": original.encode_query,
        "document": original.encode_document,
        None: original.encode,
    }
    for name, method in methods.items():
        expected = method(TEXTS, convert_to_tensor=True)
        for file in files:
            torch.testing.assert_close(file.embed(TEXTS, name), expected, atol=tolerance, rtol=1e-4)


def test_every_family_has_a_tiny_model():
    assert set(sources.FAMILIES) == {*ENCODERS, *DECODERS}


@pytest.mark.parametrize("family", sources.FAMILIES)
def test_an_embedder_gives_sentence_transformers_vectors(encoder, family):
    assert_embeds_alike(encoder(family), exact_files(encoder(family), family))
    if family in IN_GGUF:
        file = edgeproof.load(lowered(encoder(family), "gguf-f16"))
        assert_embeds_alike(encoder(family), [file], tolerance=3e-3)


@pytest.mark.parametrize(
    "modules",
    [
        {"pooling": ("cls", "max", "weightedmean"), "steps": ()},
        {"pooling": "max", "steps": (), "prompts": {"passage": "A: ", "other": "B: "}},
        {
            "pooling": "mean_sqrt_len_tokens",
            "steps": ("LayerNorm", "Normalize"),
            "truncate_dim": 40,
        },
        {
            "steps": (
                {"out_features": 32, "bias": True, "activation_function": "torch.nn.Tanh"},
                {"out_features": 32, "use_residual": True},
            ),
            "default_prompt_name": "query",
        },
    ],
)
def test_every_pooling_and_module(tmp_path, modules):
    source = sources.save(tmp_path / "source", **modules)
    assert_embeds_alike(source, exact_files(source, "bert"))


@pytest.mark.parametrize(("family", "kind"), HEADS)
def test_a_classifier_gives_transformers_logits(encoder, family, kind):
    source = encoder(family, kind)
    tokenizer = AutoTokenizer.from_pretrained(source)
    original = sources.CLASSES[kind].from_pretrained(source)
    texts = [*TEXTS, ("Is it open?", TEXTS[1])] if kind == "classifier" else TEXTS
    for file in exact_files(source, family):
        for text, logits in zip(texts, file._model.outputs(texts), strict=True):
            parts = [text] if isinstance(text, str) else text
            expected = original(**tokenizer(*parts, truncation=True, return_tensors="pt")).logits[0]
            torch.testing.assert_close(logits, expected.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_a_reranker_ranks_as_a_cross_encoder_does(encoder, family):
    source = encoder(family, "reranker")
    expected = CrossEncoder(str(source), device="cpu").rank("When is it open?", TEXTS)
    files = exact_files(source, family)
    files += [edgeproof.load(lowered(source, "gguf-f16"))] if family != "bert" else []
    for file in files:
        ranked = file.rank("When is it open?", TEXTS)
        assert [each["index"] for each in ranked] == [each["corpus_id"] for each in expected]
        scores = [float(each["score"]) for each in expected]
        assert [each["score"] for each in ranked] == pytest.approx(scores, abs=2e-3)
