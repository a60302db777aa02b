"""What a multimodal model takes beside text, which no artifact does."""

import re
from collections.abc import Iterator
from typing import Any

TOWERS = {
    "images": re.compile(r"(vision|visual|image|video)\w*_config"),
    "audio": re.compile(r"(audio|speech)\w*_config"),
}


def dropped_modalities(name: str, config: dict[str, Any]) -> tuple[str, ...]:
    """A warning, if the config has a vision or an audio half."""
    parts = list(_parts(config))
    # mlx-lm removes `vision_config`, and Fuyu never had one.
    has_image_token = config.get("image_token_id") or config.get("image_token_index")
    if has_image_token and "text_config" in parts and "vision_config" not in config:
        parts.append("vision_config")
    dropped = [kind for kind, tower in TOWERS.items() if any(map(tower.fullmatch, parts))]
    if not dropped:
        return ()
    return (
        f"Only the text half of {name} is converted. The file takes no {' or '.join(dropped)}.",
    )


def _parts(config: dict[str, Any]) -> Iterator[str]:
    """The keys of the configs inside it, at any depth."""
    for key, value in config.items():
        if key.endswith("_config") and value and isinstance(value, dict):
            yield key
            yield from _parts(value)
