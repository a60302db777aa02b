"""The config, tokenizer and licence files that travel with an artifact."""

import shutil
from pathlib import Path
from typing import Any

from tokenizers import decoders, normalizers, pre_tokenizers

from edgeproof.checkpoint.files import LEGAL_FILE, write_json
from edgeproof.checkpoint.source import Checkpoint
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.errors import InputError

TOKENIZER_FILES = (
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def write_sidecars(checkpoint: Checkpoint, model: Any, folder: Path) -> Tokenizer:
    folder.mkdir()
    legal = filter(LEGAL_FILE.fullmatch, checkpoint.full.digests | checkpoint.digests)
    for name in (*TOKENIZER_FILES, *legal):
        if path := checkpoint.file(name):
            shutil.copyfile(path, folder / name)
    config = _portable(model.config.to_diff_dict()) | _legacy_keys(model.config)
    config["architectures"] = [type(model).__name__]
    generation = _portable(checkpoint.json_file("generation_config.json"))
    settings = _portable(checkpoint.json_file("tokenizer_config.json"))
    if not checkpoint.file("tokenizer.json"):
        settings = _from_sentencepiece(checkpoint, model.config, folder) | settings
    # A multimodal config keeps its stop tokens outside the text half.
    write_json(
        folder / "config.json", checkpoint.full.json_file("config.json") | {"text_config": config}
    )
    write_json(folder / "generation_config.json", generation)
    write_json(folder / "tokenizer_config.json", settings)

    tokenizer = Tokenizer(folder)
    if (highest := max(tokenizer.backend.get_vocab().values())) >= model.config.vocab_size:
        _refuse_if_used(checkpoint, tokenizer, highest, model.config.vocab_size)
    # Transformers.js reads BOS, and React Native the template, from tokenizer_config.json alone.
    settings = tokenizer.special | settings | {"add_bos_token": bool(tokenizer.prefix)}
    if tokenizer.prefix:
        settings["bos_token"] = tokenizer.backend.id_to_token(tokenizer.prefix[0])
    if tokenizer.template:
        settings["chat_template"] = tokenizer.template
    (folder / "chat_template.json").unlink(missing_ok=True)
    write_json(folder / "config.json", config)
    write_json(
        folder / "generation_config.json", generation | {"eos_token_id": tokenizer.stop_ids or None}
    )
    write_json(folder / "tokenizer_config.json", settings)
    return tokenizer


def _refuse_if_used(checkpoint: Checkpoint, tokenizer: Tokenizer, highest: int, rows: int) -> None:
    """Gemma 3's text models have an image token past their table, which text never produces."""
    used = [
        *tokenizer.stop_ids,
        *tokenizer.chat([user("a")]),
        tokenizer.backend.get_vocab_size(False) - 1,
    ]
    if max(used) >= rows:
        raise InputError(
            f"{checkpoint.name}: the tokenizer has ids up to {highest}, but the model has {rows} "
            "embeddings. Call resize_token_embeddings before saving, or use its own tokenizer."
        )


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that hold a path on this machine, or name remote code."""
    local = ("name_or_path", "_file", "_dir", "auto_map", "is_local", "local_files_only")
    return {
        key: value for key, value in settings.items() if not key.endswith(local) and key != "token"
    }


def _legacy_keys(config: Any) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would silently use its own default base."""
    rope = dict(getattr(config, "rope_parameters", None) or {})
    keys: dict[str, Any] = {"torch_dtype": str(config.dtype).removeprefix("torch.")}
    if config.model_type == "gemma3_text":
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" in rope:
        keys["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            keys["rope_scaling"] = rope
    return keys


def _from_sentencepiece(checkpoint: Checkpoint, config: Any, folder: Path) -> dict[str, Any]:
    from transformers import AutoTokenizer

    source = checkpoint if "tokenizer.model" in checkpoint.digests else checkpoint.full
    try:
        converted = AutoTokenizer.from_pretrained(
            source.folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # Each converter raises its own kinds.
        raise InputError(f"{checkpoint.name}: tokenizer.model cannot be read: {error}") from None
    backend = converted.backend_tokenizer
    if isinstance(spaces := backend.pre_tokenizer, pre_tokenizers.Metaspace) and not spaces.split:
        # SentencePiece's own rule, in the form that ExecuTorch's tokenizer reads too.
        steps = [backend.normalizer] if backend.normalizer else []
        steps += [] if spaces.prepend_scheme == "never" else [normalizers.Prepend("▁")]
        backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
        # Without the usual Strip step, on which ExecuTorch raises for a part of a character.
        restore = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(restore)
    backend.save(str(folder / "tokenizer.json"))
    return dict(converted.special_tokens_map)
