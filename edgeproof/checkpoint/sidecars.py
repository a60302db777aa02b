"""The config, tokenizer and licence files that travel with an artifact."""

import shutil
from pathlib import Path

from transformers import PreTrainedModel

from edgeproof.checkpoint.auto_tokenizer import load_tokenizer, portable
from edgeproof.checkpoint.config import shipped_config
from edgeproof.checkpoint.files import LEGAL_FILE, write_json
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.template import with_defaults
from edgeproof.checkpoint.tokenizer import Tokenizer, named, user, write_settings
from edgeproof.errors import InputError


def write_sidecars(checkpoint: Checkpoint, model: PreTrainedModel, folder: Path) -> Tokenizer:
    folder.mkdir()
    copy_legal_files(checkpoint, folder)
    write_tokenizer(checkpoint, folder)
    config = shipped_config(checkpoint, model)
    generation = portable(checkpoint.json_file("generation_config.json"))
    # A multimodal config keeps its stop tokens outside the text half.
    write_json(
        folder / "config.json", checkpoint.full.json_file("config.json") | {"text_config": config}
    )
    write_json(folder / "generation_config.json", generation)

    tokenizer = Tokenizer(folder)
    highest = max(tokenizer.backend.get_vocab().values())
    if highest >= model.config.vocab_size:
        _refuse_if_used(checkpoint, tokenizer, highest, model.config.vocab_size)
    write_json(folder / "config.json", config)
    write_json(
        folder / "generation_config.json", generation | {"eos_token_id": tokenizer.stop_ids or None}
    )
    return tokenizer


def copy_legal_files(checkpoint: Checkpoint, folder: Path) -> None:
    for name in filter(LEGAL_FILE.fullmatch, checkpoint.full.digests | checkpoint.digests):
        path = checkpoint.file(name)
        if path:
            shutil.copyfile(path, folder / name)


def write_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """One spelling, whatever the source's: a tokenizer.json that is right as it is written."""
    source = load_tokenizer(checkpoint)
    source.backend.save(str(folder / "tokenizer.json"))
    replaced = ("added_tokens_decoder", "fast_tokenizer_files")
    settings = {key: value for key, value in source.settings.items() if key not in replaced}
    settings |= source.special
    # transformers 4 knows the plain class only by its old name.
    kind = type(source.auto).__name__ if "AutoTokenizer" in source.readings else "TokenizersBackend"
    settings["tokenizer_class"] = kind.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    # Transformers.js adds BOS only where this says so.
    settings["add_bos_token"] = source.adds_bos
    templates = with_defaults(named(source.auto.chat_template), checkpoint.chat_template_kwargs)
    write_settings(folder, settings, templates)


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
