"""Tell a checkpoint's kind. An embedding model may have a language model's very same tensors."""

from contextlib import suppress

import tokenizers

from edgeproof.checkpoint.files import ADAPTER_CONFIG, MODULES, SENTENCE_TRANSFORMERS_FILES
from edgeproof.checkpoint.model_card import card_metadata
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.errors import InputError
from edgeproof.records.encoding import CLASSIFIER, EMBEDDER, RERANKER, TAGGER

ENCODERS = (
    *("albert", "bert", "camembert", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "roberta", "xlm-roberta"),
)
DECODERS = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
"""The model types that are converted as embedding models, rerankers and classifiers."""
PIPELINES = ("feature-extraction", "sentence-similarity", "text-ranking")
HEADS = {"ForSequenceClassification": CLASSIFIER, "ForTokenClassification": TAGGER}
ADAPTER_TASKS = {"SEQ_CLS": CLASSIFIER, "TOKEN_CLS": TAGGER}
ONLY_PRETRAINED = ("Model", "ForMaskedLM", "ForPreTraining")


def kind_of_source(checkpoint: Checkpoint) -> str | None:
    """None for a model that writes text. A classifier with one output is still a classifier."""
    config = checkpoint.full.json_file("config.json")
    architecture = str(next(iter(config.get("architectures") or []), "Model"))
    task = checkpoint.json_file(ADAPTER_CONFIG).get("task_type")
    if task in ADAPTER_TASKS:
        return ADAPTER_TASKS[task]
    for ending, kind in HEADS.items():
        if architecture.endswith(ending):
            return kind
    if checkpoint.file(MODULES):
        saved_as = checkpoint.json_file("config_sentence_transformers.json").get("model_type")
        return RERANKER if saved_as == "CrossEncoder" else EMBEDDER
    is_encoder = config.get("model_type") in ENCODERS and not config.get("is_decoder")
    sign = _sign_of_modules(checkpoint) or (not is_encoder and _sign_of_embedding(checkpoint))
    if sign:
        raise InputError(
            f"{checkpoint.name} is an embedding or ranking model: {sign}. It has no {MODULES}, "
            "which says how it pools its tokens. Copy that and the folders that it names, or save "
            "the model with sentence-transformers."
        )
    is_bare = architecture.endswith(ONLY_PRETRAINED) and "LMHead" not in architecture
    return EMBEDDER if is_encoder and is_bare else None


def _sign_of_modules(checkpoint: Checkpoint) -> str | None:
    for name in SENTENCE_TRANSFORMERS_FILES:
        if checkpoint.file(name):
            return f"it has sentence-transformers' {name}"
    return None


def _sign_of_embedding(checkpoint: Checkpoint) -> str | None:
    for part in filter(None, (checkpoint, checkpoint.base)):
        card = card_metadata(part.file("README.md"))
        if card.get("pipeline_tag") in PIPELINES:
            return f"README.md has the pipeline_tag {card['pipeline_tag']}"
        if card.get("library_name") == "sentence-transformers":
            return "README.md has the library_name sentence-transformers"
    if checkpoint.json_file(ADAPTER_CONFIG).get("task_type") == "FEATURE_EXTRACTION":
        return f"{ADAPTER_CONFIG} has the task_type FEATURE_EXTRACTION, not CAUSAL_LM"
    config = checkpoint.text_config()
    # Gemma 4's "vision" is for its image tokens alone.
    if config.get("use_bidirectional_attention") in (True, "all"):
        return "config.json has use_bidirectional_attention"
    if config.get("is_causal") is False:
        return "config.json has is_causal set to false"
    architectures = config.get("architectures") or [""]
    headless = all(each.endswith("Model") and "LMHead" not in each for each in architectures)
    if headless and _closes_each_text(checkpoint):
        return "it has no head, and its tokenizer closes each text with a token to pool"
    return None


def _closes_each_text(checkpoint: Checkpoint) -> bool:
    path = checkpoint.file("tokenizer.json")
    if path:
        with suppress(Exception):  # An unreadable file is refused where the tokenizer is loaded.
            backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
            backend.no_padding()
            return bool(backend.encode("a").special_tokens_mask[-1])
    return bool(checkpoint.json_file("tokenizer_config.json").get("add_eos_token"))
