"""A model's licence is what its card says, whatever its architecture."""

from edgeproof.checkpoint.model_card import card_metadata
from edgeproof.checkpoint.record import Checkpoint

KEYS = ("license", "license_name", "license_link")


def stated_licence(checkpoint: Checkpoint) -> dict[str, str | None]:
    """What this checkpoint's own card says under each of `KEYS`."""
    card = own_card(checkpoint)
    licence, name, link = (_first(card.get(key)) for key in KEYS)
    return dict(zip(KEYS, (licence and licence.lower(), name, link), strict=True))


def own_card(checkpoint: Checkpoint) -> dict[str, object]:
    """The metadata of its own card. Its base's does not count."""
    has_card = "README.md" in checkpoint.digests
    return card_metadata(checkpoint.folder / "README.md" if has_card else None)


def _first(value: object) -> str | None:
    value = value[0] if isinstance(value, list) and value else value
    return value.strip() or None if isinstance(value, str) else None
