"""The metadata at the top of a source's README.md."""

from pathlib import Path

from huggingface_hub import ModelCard
from yaml import YAMLError


def card_metadata(path: Path | None) -> dict[str, object]:
    """Nothing if there is no card, or its metadata is not valid."""
    if not path:
        return {}
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        return dict(ModelCard(text, ignore_metadata_errors=True).data.to_dict())
    except (ValueError, TypeError, YAMLError):
        return {}
