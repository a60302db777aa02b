"""Whether an answer is the right one, under each built-in scoring."""

import json
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from edgeproof.checks.wording import contains, same_whole
from edgeproof.records.task import BuiltInScoring, Said

FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL | re.IGNORECASE)
NOT_JSON = object()


def score(
    scoring: BuiltInScoring,
    expected: Said,
    answer: Said,
    prompt: str = "",
    others: Collection[str] = (),
) -> float:
    """From 0 to 1. Only `chrf` gives a score between them.

    `others` are the task's right answers as `wording.folded` gives them, which `contains` needs.
    """
    if answer.cut_off:
        return 0
    if expected.calls or answer.calls:
        # An app finds a model's calls by that model's own marks.
        return float(expected.syntax == answer.syntax and _same_calls(expected, answer))
    if scoring == "chrf":
        from sacrebleu.metrics import CHRF

        return float(CHRF().sentence_score(answer.content, [expected.content]).score) / 100
    if scoring == "contains":
        return float(contains(expected.content, answer.content, prompt, others))
    return float(_same_content(scoring, expected, answer))


def agree(scoring: BuiltInScoring, first: Said, second: Said) -> bool:
    """Whether two models gave the same answer, though each may spell calls in its own way."""
    if first.cut_off or second.cut_off:
        return _same_so_far(first, second)
    if not (first.content or first.calls):
        return first.text == second.text
    if first.calls or second.calls:
        return _same_calls(first, second)
    return _same_content(scoring, first, second)


def _same_so_far(first: Said, second: Said) -> bool:
    """Whether one is the start of the other, and was cut off there by a shorter context."""
    shorter, longer = sorted((first, second), key=lambda said: len(said.text))
    if shorter.text == longer.text:
        return True
    start = shorter.text.rstrip("\N{REPLACEMENT CHARACTER}")  # It may end within a character.
    return shorter.cut_off and bool(start) and longer.text.startswith(start)


def _same_calls(first: Said, second: Said) -> bool:
    """The same calls in the same order. An argument that is null is one that was left out."""

    def calls(said: Said) -> list[tuple[str, Any]]:
        return [(call.name, _comparable(call.arguments, True)) for call in said.calls]

    return calls(first) == calls(second)


def _same_content(scoring: BuiltInScoring, expected: Said, answer: Said) -> bool:
    right = expected.content
    given = answer.content
    if scoring != "exact":
        may_be_fenced = scoring == "json" or bool(FENCED.fullmatch(right))
        value = _parsed(right, may_be_fenced, expected.nulls_are_absent)
        is_json = value is not NOT_JSON if scoring == "json" else isinstance(value, dict | list)
        if is_json:
            return bool(value == _parsed(given, may_be_fenced, expected.nulls_are_absent))
    # A call that could not be parsed is no prose, in which letter case would not matter.
    if scoring in ("exact", "json") or expected.syntax:
        return right.split() == given.split()
    return same_whole(right, given)


def _parsed(text: str, may_be_fenced: bool, nulls_are_absent: bool) -> Any:
    """The text's one JSON value in a form to compare, or NOT_JSON."""
    fenced = FENCED.fullmatch(text) if may_be_fenced else None
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=Decimal)
        return _comparable(value, nulls_are_absent)
    except (ValueError, RecursionError, ArithmeticError):
        return NOT_JSON


def _comparable(value: Any, nulls_are_absent: bool) -> Any:
    """The value with its booleans marked, since to Python true equals 1."""
    if isinstance(value, bool):
        return ("boolean", value)
    if isinstance(value, list):
        return [_comparable(item, nulls_are_absent) for item in value]
    if isinstance(value, dict):
        return {
            key: _comparable(item, nulls_are_absent)
            for key, item in value.items()
            if item is not None or not nulls_are_absent
        }
    return value
