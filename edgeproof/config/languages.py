"""The languages that have built-in text, from which a smaller vocabulary is chosen."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from edgeproof.config.settings import suggestion

LANGUAGES = {
    "ar": "arabic",
    "code": "code",
    "de": "german",
    "en": "english",
    "es": "spanish",
    "fr": "french",
    "hi": "hindi",
    "id": "indonesian",
    "it": "italian",
    "ja": "japanese",
    "ko": "korean",
    "nl": "dutch",
    "pl": "polish",
    "pt": "portuguese",
    "ru": "russian",
    "th": "thai",
    "tr": "turkish",
    "uk": "ukrainian",
    "vi": "vietnamese",
    "zh": "chinese",
}
DEFAULT_LANGUAGES = ("en",)


def _code(word: str) -> str:
    """A region or a script, as in pt-BR, is passed over."""
    name = re.split(r"[-_]", word.lower())[0]
    for code, english in LANGUAGES.items():
        if name in (code, english):
            return code
    raise ValueError(
        f"there is no built-in text for {word}. {suggestion(name, list(LANGUAGES.values()))} "
        "For another language, give text in it as `calibration`."
    )


def _codes(value: Any) -> Any:
    names = value if isinstance(value, list | tuple) else [value]
    words = (word for name in names for word in re.findall(r"[^\s,]+", str(name)))
    return sorted(set(map(_code, words)))


Languages = Annotated[tuple[str, ...], BeforeValidator(_codes)]
