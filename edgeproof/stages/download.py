"""The size of what an app downloads: estimated from a checkpoint, and measured in an artifact."""

from functools import cache
from pathlib import Path

import tokenizers

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.base import Record
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.vocabulary.pieces import Pieces

BYTES_PER_TOKEN = 130
"""In a tokenizer.json with the most merges, for a source that has its tokens in another file."""
SETTINGS_BYTES = 4096
"""For the configs of a checkpoint, whose template is counted apart."""


class TokenizerFile(Record):
    size: int | None = None
    """In bytes, as it is shipped. None if the source has no tokenizer.json that can be read."""
    trimmable: bool = False


def size_evidence(recipe: Recipe, artifact: Path) -> Evidence:
    """The sizes of a model file, or of the one in a folder, and the check of `max_size`."""
    traits = FORMATS[recipe.format]
    download_mb = traits.download_bytes(artifact) / 1e6
    metrics = {"size_mb": traits.model_bytes(artifact) / 1e6, "download_mb": download_mb}
    if not recipe.max_size:
        return Evidence(metrics=dict(metrics))
    fault = f"its download of {download_mb:.4g} MB is over the max_size of {recipe.max_size:g}"
    check = confirm("runtime", "size", download_mb <= recipe.max_size, fault)
    return Evidence(metrics=dict(metrics), measurements=(check,))


def estimated_side_bytes(checkpoint: Checkpoint, recipe: Recipe, kept: int, tokens: int) -> int:
    """What is downloaded beside the model, if `kept` of the checkpoint's `tokens` are kept."""
    if not FORMATS[recipe.format].side_files:
        return 0
    whole = tokenizer_file(checkpoint).size or BYTES_PER_TOKEN * tokens
    template = checkpoint.file("chat_template.jinja")
    template_bytes = template.stat().st_size if template else 0
    return whole * kept // tokens + SETTINGS_BYTES + 2 * template_bytes


def tokenizer_file(checkpoint: Checkpoint) -> TokenizerFile:
    path = checkpoint.file("tokenizer.json")
    if not path:
        return TokenizerFile()
    digests = checkpoint.full.digests | checkpoint.digests
    return _read(path, digests["tokenizer.json"])


@cache
def _read(path: Path, digest: str) -> TokenizerFile:
    """The digest is only the cache's key."""
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception:  # It raises no narrower kind. The export says what is wrong with the file.
        return TokenizerFile()
    size = len(backend.to_str(pretty=True).encode())
    try:
        Pieces(backend)
    except InputError:
        return TokenizerFile(size=size)
    return TokenizerFile(size=size, trimmable=True)
