"""The config, tokenizer and `Encoding` that travel with an encoder's file."""

from pathlib import Path

import tokenizers
from tokenizers import normalizers

from edgeproof.checkpoint.auto_tokenizer import load_tokenizer
from edgeproof.checkpoint.config import shipped_config
from edgeproof.checkpoint.encoder import load_encoder
from edgeproof.checkpoint.files import write_json
from edgeproof.checkpoint.reader import Reader
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.sidecars import copy_legal_files
from edgeproof.checkpoint.tokenizer import write_settings
from edgeproof.encoders.forward import Program
from edgeproof.errors import InputError
from edgeproof.records.encoding import ENCODING

PLAIN_CLASS = "PreTrainedTokenizerFast"
STALE = ("added_tokens_decoder", "fast_tokenizer_files", "max_len", "max_length", "stride")


def load_program(checkpoint: Checkpoint, limit: int, folder: Path) -> Program:
    """The model, with its tokenizer as that is written into the folder."""
    encoder = load_encoder(checkpoint, limit)
    folder.mkdir(exist_ok=True)
    copy_legal_files(checkpoint, folder)
    _write_tokenizer(checkpoint, limit, folder)
    config = shipped_config(checkpoint, encoder.model)
    if not encoder.encoding.pooling:  # transformers leaves out labels that have no names.
        labels = dict(enumerate(encoder.config.id2label.values()))
        config |= {"id2label": labels, "label2id": {name: at for at, name in labels.items()}}
    write_json(folder / "config.json", config)
    encoder.encoding.write(folder / ENCODING)

    reader = Reader(folder, limit)
    rows = encoder.model.get_input_embeddings().num_embeddings
    used = [reader.backend.get_vocab_size(False) - 1, reader.pad_id, *reader.encode(["a"])[0].ids]
    if encoder.config.model_type != "gemma3_text":  # Its image token is past its table.
        used.append(max(reader.backend.get_vocab().values()))
    if max(used) >= rows:
        raise InputError(
            f"{checkpoint.name}: the tokenizer has ids up to {max(used)}, but the model has {rows} "
            "embeddings. Call resize_token_embeddings before saving, or use its own tokenizer."
        )
    return Program(encoder, reader)


def _write_tokenizer(checkpoint: Checkpoint, limit: int, folder: Path) -> None:
    """AutoTokenizer's reading, which is sentence-transformers' too."""
    assert checkpoint.encoding
    source = load_tokenizer(checkpoint)
    backend = source.readings.get("AutoTokenizer", source.backend)
    kind = type(source.auto).__name__.replace("TokenizersBackend", PLAIN_CLASS)
    if checkpoint.encoding.lower_case and not _lowers(backend):
        steps = filter(None, (normalizers.Lowercase(), backend.normalizer))
        backend.normalizer = normalizers.Sequence(list(steps))
        kind = PLAIN_CLASS  # A model's own class would drop that step.
    backend.save(str(folder / "tokenizer.json"))
    special = source.special
    settings = {key: value for key, value in source.settings.items() if key not in STALE}
    settings |= special | {
        "pad_token": special.get("pad_token") or special.get("eos_token") or backend.id_to_token(0),
        "tokenizer_class": kind,
        "model_input_names": list(source.auto.model_input_names),
        "model_max_length": limit,
        "padding_side": "right",
    }
    write_settings(folder, settings, templates={})


def _lowers(backend: tokenizers.Tokenizer) -> bool:
    return bool(backend.normalizer) and "A" not in backend.normalizer.normalize_str("A")
