"""The encoders that llama.cpp would serve wrongly, or not at all. It needs no torch."""

from typing import Any

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.records.encoding import RERANKER, Encoding

ARCHITECTURES = {
    **dict.fromkeys(
        ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"), "bert"
    ),
    "modernbert": "modern-bert",
    "gemma3_text": "gemma-embedding",
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
}
POOLING: dict[tuple[str, ...], str] = {("mean",): "MEAN", ("cls",): "CLS", ("lasttoken",): "LAST"}
RERANKERS = ("bert", "camembert", "electra", "modernbert", "roberta", "xlm-roberta")

Config = dict[str, Any]


def refusal_of(checkpoint: Checkpoint) -> str | None:
    encoding = checkpoint.encoding
    assert encoding
    config = checkpoint.text_config()
    if encoding.labels:
        return "llama-server and Ollama have no endpoint for labels"
    fault = _of_layers(config)
    if encoding.kind == RERANKER:
        return fault or _of_reranker(config, encoding)
    return fault or _of_embedder(checkpoint, encoding)


def _of_layers(config: Config) -> str | None:
    family = config["model_type"]
    width = config.get("hidden_size")
    if family not in ARCHITECTURES or config.get("embedding_size", width) != width:
        return f"llama.cpp does not have this {family} model's layers"
    if (
        ARCHITECTURES[family] == "bert"
        and config.get("hidden_act", config.get("activation", "gelu")) != "gelu"
    ):
        return "llama.cpp gives every BERT the activation gelu"
    if family == "gemma3_text" and not config.get("use_bidirectional_attention"):
        return "llama.cpp's Gemma embeds only with attention both ways"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    if any(each.get("rope_type", each.get("type", "default")) != "default" for each in ropes):
        return "scaled rotary positions are not written for such a model"
    return None


def _of_reranker(config: Config, encoding: Encoding) -> str | None:
    family = config["model_type"]
    if family not in RERANKERS or encoding.pooling:
        return f"llama.cpp does not have this {family} model's scoring head"
    if family in ("bert", "electra") and config.get("type_vocab_size", 2) > 1:
        return "llama.cpp has no token types, by which this model tells a query from its document"
    return None


def _of_embedder(checkpoint: Checkpoint, encoding: Encoding) -> str | None:
    config = checkpoint.text_config()
    if encoding.pooling not in POOLING:
        return f"llama.cpp does not pool by {' and '.join(encoding.pooling)}"
    if encoding.dimensions:
        return "llama-server cannot keep only some of a vector's numbers"
    steps = encoding.steps[:-1] if encoding.normalized else encoding.steps
    if not steps:
        return None
    layers = [checkpoint.json_file(f"{step.folder}/config.json") for step in steps]
    are_plain = all(
        each.get("activation_function", "").endswith("Identity")
        and not each.get("bias", True)
        and not each.get("use_residual")
        for each in layers
    )
    if (
        config["model_type"] != "gemma3_text"
        or not are_plain
        or layers[-1]["out_features"] != config["hidden_size"]
    ):
        return "after the pooling, llama.cpp has only Dense layers like EmbeddingGemma's"
    return None
