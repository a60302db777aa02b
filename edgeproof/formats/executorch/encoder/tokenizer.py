"""Tokenizer files that ExecuTorch's own tokenizer reads with training's ids."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, processors

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.reader import Reader
from edgeproof.checkpoint.tokenizer import SETTINGS
from edgeproof.encoders.sidecars import PLAIN_CLASS
from edgeproof.formats.executorch.encoder.wordpiece import as_bpe
from edgeproof.formats.executorch.running.native_tokenizer import framed_ids
from edgeproof.formats.executorch.writing.tokenizer_rules import restated
from edgeproof.formats.unigram import unigram_model

PIECES = "tokenizer.model"


def write_for_runner(source: Reader, folder: Path) -> None:
    """Rewrite the folder's copies of the source's files."""
    backend = source.tokenizer.backend
    file = json.loads(backend.to_str())
    if file["model"]["type"] == "Unigram":  # No BPE gives its ids, and SentencePiece does.
        (folder / PIECES).write_bytes(unigram_model(file, source).SerializeToString())
        return
    file = as_bpe(file, backend) if file["model"]["type"] == "WordPiece" else restated(file, False)
    file["post_processor"] = _template(backend)
    (folder / "tokenizer.json").write_text(json.dumps(file, ensure_ascii=False), encoding="utf-8")
    # A model's own class would put its own rules around this vocabulary.
    write_json(folder / SETTINGS, read_json(folder / SETTINGS) | {"tokenizer_class": PLAIN_CLASS})


def native_ids(folder: Path, source: Reader, texts: list[str]) -> list[list[int]]:
    path = folder / PIECES if (folder / PIECES).exists() else folder / "tokenizer.json"
    return framed_ids(path, texts, source.opening is not None or source.closing is not None)


def _template(backend: Tokenizer) -> Any:
    """The source's special tokens, in the only kind of post-processor that the runner has."""
    special = {}
    templates = []
    for found in (backend.encode("a"), backend.encode("a", "a")):
        parts = []
        for at, text in enumerate(found.sequence_ids):
            name = found.tokens[at] if text is None else f"${'AB'[text]}"
            if text is None:
                special[name] = found.ids[at]
            if text is None or found.sequence_ids.index(text) == at:
                parts.append(f"{name}:{found.type_ids[at]}")
        templates.append(parts)
    template = processors.TemplateProcessing(templates[0], templates[1], list(special.items()))
    return json.loads(template.__getstate__())
