"""Probe text, written for edgeproof. The quantiser never sees it."""

from importlib.resources import files
from typing import Literal

from ruamel.yaml import YAML

Round = dict[str, str]
"""A passage of each of `KINDS`."""
KINDS = ("prose", "essay", "chat", "code", "languages")


def passage(name: str) -> str:
    return (files(__name__) / f"{name}.txt").read_text(encoding="utf-8")


def first_round() -> Round:
    """The passages that every file reads."""
    return {kind: passage(kind) for kind in KINDS}


def rounds(name: Literal["longer", "apart"]) -> list[Round]:
    """Further passages. Each of those files says when it is read."""
    text = (files(__name__) / f"{name}.yaml").read_text(encoding="utf-8")
    found: list[Round] = YAML(typ="safe").load(text)
    return found


QUESTIONS = ("Why is the sky blue?", "Write a short poem about rain.")
LONG_QUESTION = "What is love? Answer in at least 600 words."
FACT = "The password for the {} is"
PASSWORDS = dict(pair.split() for pair in passage("passwords").splitlines())
SHORT_EXCHANGES = list(
    zip(*(passage(name).splitlines() for name in ("questions", "answers")), strict=True)
)
