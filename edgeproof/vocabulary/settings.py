"""The ids and the sizes of the vocabulary in config.json and the files beside it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
HOLDS_IDS = re.compile(r".*(_token_(ids?|index)|suppress_tokens|_words_ids)")
PAIRS = {"forced_decoder_ids": 1, "sequence_bias": 0}
"""Lists of pairs, by which half holds the ids."""
Change = Callable[[int], int | None]


def named_ids(settings: dict[str, Any]) -> set[int]:
    found = set[int]()
    _changed(settings, found.add)
    return found


def renumbered(settings: dict[str, Any], kept: Sequence[int]) -> dict[str, Any]:
    """`kept` ascends, so a table that ended before the last tokens still does."""
    new = {old: at for at, old in enumerate(kept)}
    sizes = {
        key: bisect_left(kept, size)
        for key, size in settings.items()
        if "vocab_size" in key and type(size) is int
    }
    return _changed(settings, new.get) | sizes


def _changed(settings: dict[str, Any], change: Change) -> dict[str, Any]:
    changed = dict(settings)
    for key, value in settings.items():
        if HOLDS_IDS.fullmatch(key):
            changed[key] = _within(value, change)
        elif key in PAIRS and isinstance(value, list):
            changed[key] = [
                [
                    _within(half, change) if at == PAIRS[key] else half
                    for at, half in enumerate(pair)
                ]
                for pair in value
            ]
    return changed


def _within(value: Any, change: Change) -> Any:
    """An id that no token has is dropped. A negative one stands for none, and stays."""
    if isinstance(value, list | tuple):
        return [new for each in value if (new := _within(each, change)) is not None]
    return change(value) if type(value) is int and value >= 0 else value
