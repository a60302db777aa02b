"""A model's licence is what its card says, whatever its architecture."""

from huggingface_hub import ModelCard
from yaml import YAMLError

from edgeproof.checkpoint.source import Checkpoint

KEYS = ("license", "license_name", "license_link")


def stated_licence(checkpoint: Checkpoint) -> dict[str, str | None]:
    """What this checkpoint's own card says under each of `KEYS`. Its base's does not count."""
    card = _metadata(checkpoint)
    licence, name, link = (_first(card.get(key)) for key in KEYS)
    return dict(zip(KEYS, (licence and licence.lower(), name, link), strict=True))


def _metadata(checkpoint: Checkpoint) -> dict[str, object]:
    if "README.md" not in checkpoint.digests:
        return {}
    text = (checkpoint.folder / "README.md").read_text(encoding="utf-8-sig", errors="replace")
    try:
        return dict(ModelCard(text, ignore_metadata_errors=True).data.to_dict())
    except (ValueError, TypeError, YAMLError):
        return {}


def _first(value: object) -> str | None:
    value = value[0] if isinstance(value, list) and value else value
    return value.strip() or None if isinstance(value, str) else None
