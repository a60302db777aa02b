"""Tell an embedding model from a language model, which may have the very same tensors."""

from contextlib import suppress

import tokenizers

from edgeproof.checkpoint.files import ADAPTER_CONFIG, SENTENCE_TRANSFORMERS_FILES
from edgeproof.checkpoint.model_card import card_metadata
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.errors import InputError

PIPELINES = ("feature-extraction", "sentence-similarity", "text-ranking")


def check_not_embedding(checkpoint: Checkpoint) -> None:
    sign = _sign_of_embedding(checkpoint)
    if sign:
        raise InputError(
            f"{checkpoint.name} is an embedding or ranking model: {sign}. "
            "Only models that write text can be converted."
        )


def _sign_of_embedding(checkpoint: Checkpoint) -> str | None:
    for name in SENTENCE_TRANSFORMERS_FILES:
        if name in checkpoint.digests:
            return f"it has sentence-transformers' {name}"
    card = card_metadata(checkpoint.file("README.md"))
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
