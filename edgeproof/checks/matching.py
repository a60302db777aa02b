"""Whether an answer is the right one, under each kind of scoring."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import combinations
from typing import Any

from edgeproof.records.task import Scoring

LETTER = r"[^\W\u2e80-\ud7ff]"
"""Of a script that puts spaces between its words."""
FENCE = re.compile(r"\A```\w*\s*|\s*```\Z")
MARK = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
FACT_WORDS = 4


def _number(text: str) -> tuple[Decimal]:
    """So that 1 equals 1.0, and not true."""
    return (Decimal(text),)


DECODER = json.JSONDecoder(parse_int=_number, parse_float=_number, strict=False)


def choose_scoring(right: Sequence[str]) -> Scoring:
    """`contains` is for short facts. Labels repeat, and one may be a part of another."""
    texts = [_plain(each) for each in right]
    if any(_calls(text) or isinstance(_parsed(text), dict | list) for text in texts):
        return "json"
    distinct = {text.casefold() for text in texts}
    short = all(0 < len(text.split()) <= FACT_WORDS for text in distinct)
    facts = short and 2 * len(distinct) > len(texts)
    words = (text.split() for text in distinct)
    runs = (
        " ".join(w[a:b])
        for w in words
        for a, b in combinations(range(len(w) + 1), 2)
        if b - a < len(w)
    )
    return "contains" if facts and distinct.isdisjoint(runs) else "exact"


def matches(scoring: Scoring, right: str, answer: str) -> bool:
    right, answer = _plain(right), _plain(answer)
    if scoring == "json" and (
        calls := _calls(right)
    ):  # An app finds them by the marks around them.
        return calls == _calls(answer) and set(MARK.findall(right)) <= set(MARK.findall(answer))
    if scoring == "json" and (value := _parsed(right)) is not None:
        return bool(value == _parsed(answer))
    right, answer = " ".join(right.split()), " ".join(answer.split())
    return right == answer or (scoring == "contains" and _contains(answer, right))


def _contains(text: str, part: str) -> bool:
    """Not as a piece of a longer word or number."""
    whole = rf"(?<!{LETTER})(?<!\d[.,]){re.escape(part)}(?![.,]\d)(?!{LETTER})"
    return bool(part and re.search(whole, text, re.IGNORECASE))


def _plain(text: str) -> str:
    """Without a reasoning model's thoughts."""
    return text.rpartition("</think>")[2].strip()


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError, ArithmeticError):
        return DECODER.decode(FENCE.sub("", text))
    return None


def _calls(text: str) -> list[tuple[str, Any]]:
    """Each tool call's name and arguments, whatever surrounds them."""
    calls = []
    for value in _objects(text):
        match value.get("function", value):
            case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
                calls.append((name, _parsed(given) if isinstance(given, str) else given))
    return calls


def _objects(text: str) -> Iterator[dict[str, Any]]:
    at = 0
    while (at := text.find("{", at)) >= 0:
        try:
            value, at = DECODER.raw_decode(text, at)
        except (ValueError, RecursionError, ArithmeticError):
            at += 1
        else:
            yield value
