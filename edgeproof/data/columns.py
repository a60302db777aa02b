"""The usual names of a row's columns. Within each group, the first that a row has is preferred."""

import re
from collections.abc import Iterable

from edgeproof.config.rows import Columns

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("prompt", "instruction", "question", "query", "problem")
INPUTS = ("input", "context")
"""What a question is about. They are part of the prompt whatever else is."""
TEXTS = ("text", "sentence")
OVERRIDING_ANSWERS = ("expected", "completion")
"""These take the place of a chat's last turn, if that is the assistant's."""
ANSWERS = (
    *OVERRIDING_ANSWERS,
    "expected_output",
    "expected_answer",
    "ground_truth",
    "output",
    "response",
    "answer",
    "target",
    "solution",
    "reference",
)
LABELS = ("label_text", "label", "intent", "category", "class", "sentiment", "summary")
"""Beside one of `ANSWERS` these describe the row, as Dolly's `category` does."""
SETTINGS = ("system", "system_prompt", "history", "tools", "functions")
IDENTIFIER = re.compile(r"|#|(.*_)?(id|idx|index|uuid)|unnamed:_\d+|__index_level_\d+__")
"""Names that number the rows, pandas' among them. No answer is lost with such a column."""


def prompt_columns(named: Columns) -> set[str]:
    """The names under which a row's prompt may stand."""
    return {*CHATS, *QUESTIONS, *INPUTS, *TEXTS, *named.prompt, *named.also}


def read_columns(named: Columns) -> set[str]:
    """Every name that may be read."""
    names = prompt_columns(named) | {*ANSWERS, *LABELS, *SETTINGS}
    if named.answer:
        names.add(named.answer)
    return names


def listed(names: Iterable[str]) -> str:
    return ", ".join(filter(None, names))[:200] or "none"


def no_prompt(names: Iterable[str], named: Columns) -> str:
    """The fault of a row whose columns, `names`, lack its prompt."""
    if named.prompt:
        return f"prompt_column names {listed(named.prompt)}, but the columns are {listed(names)}"
    return (
        f"the columns are {listed(names)}, and a row needs text, messages, conversations, "
        "instruction or prompt. Name the prompt's column with prompt_column (--prompt-column)"
    )
