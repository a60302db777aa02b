"""Probe text, written for edgeproof. The quantiser never sees it."""

from importlib.resources import files


def passage(name: str) -> str:
    return (files(__name__) / f"{name}.txt").read_text(encoding="utf-8")


QUESTIONS = ("Why is the sky blue?", "Write a short poem about rain.")
LONG_QUESTION = "What is love? Answer in at least 600 words."
FACT = "The password for the {} is"
PASSWORDS = dict(pair.split() for pair in passage("passwords").splitlines())
SHORT_EXCHANGES = list(
    zip(*(passage(name).splitlines() for name in ("questions", "answers")), strict=True)
)
