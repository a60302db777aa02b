"""Probe text, written for edgeproof. The quantiser never sees it."""

from importlib.resources import files


def passage(name: str) -> str:
    return (files(__name__) / f"{name}.txt").read_text(encoding="utf-8")


QUESTIONS = ("Why is the sky blue?", "Write a short poem about rain.")
LONG_QUESTION = "What is love? Answer in at least 600 words."
SHORT_EXCHANGES = (
    ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ("Say thank you in French, and nothing else.", "Merci."),
    ("How many days are in a week?", "There are seven days in a week."),
    ("Goodbye!", "Goodbye! Have a nice day."),
)
FACT = "The secret word is lantern.\n\n"
RECALL_CUE, RECALL_ANSWER = "\n\nAs I said, the secret word is", " lantern"
