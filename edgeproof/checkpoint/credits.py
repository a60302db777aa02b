"""What a model's card says of its licence and origin, for a file that carries that inside it."""

import re
from typing import Any

from edgeproof.checkpoint.licence import own_card, stated_licence
from edgeproof.checkpoint.record import Checkpoint

REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
LANGUAGE = re.compile(r"[\w-]+", re.ASCII)


def credits_of(checkpoint: Checkpoint, licence: str | None) -> dict[str, Any]:
    """Keys of a card's front matter. `licence` is the publisher's, in place of the card's.

    Trainers write their own paths into cards, so only the Hub's ids are kept.
    """
    card = own_card(checkpoint)
    stated = stated_licence(checkpoint)
    credits: dict[str, Any] = (
        stated if licence in (None, stated["license"]) else {"license": licence}
    )
    on_hub = [each.name for each in (checkpoint.base, checkpoint) if each and each.revision]
    named = [] if checkpoint.base else _words(card.get("base_model"), REPO)
    credits["base_model"] = named or on_hub[:1]
    credits["datasets"] = _words(card.get("datasets"), REPO)
    credits["language"] = _words(card.get("language"), LANGUAGE)
    return {key: value for key, value in credits.items() if value}


def _words(value: object, pattern: re.Pattern[str]) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and pattern.fullmatch(each)]
