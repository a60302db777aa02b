"""Tell whether an artifact's vocabulary was trimmed, without torch."""

from contextlib import suppress
from pathlib import Path

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.languages import DEFAULT_LANGUAGES
from edgeproof.errors import InputError
from edgeproof.records.manifest import Manifest


def trimmed_size(folder: Path, manifest: Manifest | None, original: Checkpoint) -> int | None:
    """As its manifest says. Without one, if its tokenizer has only some of the original's."""
    shipped = folder / "tokenizer.json"
    if not manifest:
        own = _tokens(shipped)
        whole = _tokens(original.file("tokenizer.json"))
        return len(own) if own and own < whole else None
    size = manifest.metrics.get("vocabulary")
    if size and not shipped.is_file():
        raise InputError(
            f"{folder} has a trimmed vocabulary and no tokenizer.json, which says what its ids "
            "mean. Copy the one that it was made with; the original's does not fit."
        )
    return int(size) if size else None


def trimmed_for(manifest: Manifest | None) -> tuple[str, ...]:
    """The languages that an artifact's vocabulary is held to, as when it was made."""
    if not manifest:
        return DEFAULT_LANGUAGES
    roles = ("task", "evaluation", "calibration")
    had_own_text = any(f"length_ratio_{role}" in manifest.metrics for role in roles)
    return tuple(manifest.recipe.get("languages") or (() if had_own_text else DEFAULT_LANGUAGES))


def _tokens(path: Path | None) -> set[str]:
    """A file that cannot be read is left for the checks to report."""
    with suppress(InputError, OSError, KeyError, TypeError):
        vocabulary = read_json(path)["model"]["vocab"] if path else {}
        return set(vocabulary if isinstance(vocabulary, dict) else (t for t, _ in vocabulary))
    return set()
