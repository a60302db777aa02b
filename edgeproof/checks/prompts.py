"""The one check that a runtime gives the model its training's ids, for text and for chats.

A format says how its runtime encodes text and makes a prompt. All that is compared is here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import tokenizers

from edgeproof.checks.token_ids import Texts, contrast
from edgeproof.errors import InputError, RunnerError
from edgeproof.records.evidence import Measurement, confirm

C = TypeVar("C")


def check_ids(
    name: str, texts: Texts, ids: list[list[int]], also_differs: Sequence[str] = ()
) -> Measurement:
    """Chats and everyday text must have the source's ids. Any other text that has not is stated.

    `ids` are the runtime's, for each of `texts.all`.
    """
    everyday, unusual = texts.differences(ids)
    if everyday:
        return confirm("runtime", name, False, f"it differs on {everyday[0]}")
    unusual += also_differs
    detail = f"it differs on: {'; '.join(unusual)}" if unusual else ""
    return Measurement(gate="runtime", name=name, status="passed", detail=detail)


def chat_fault(
    chats: Mapping[str, C],
    actual: Callable[[C], list[int]],
    trained: Callable[[C], list[int]],
    source: tokenizers.Tokenizer,
) -> str:
    """How the runtime's prompt parts from training's, in the first chat where it does, or "".

    `chats` are by what a message calls them. One that `trained` refuses is left out, as many
    templates refuse a system message, or tools.
    """
    for label, chat in chats.items():
        try:
            before = trained(chat)
        except InputError:
            continue
        try:
            ids = actual(chat)
        except (InputError, RunnerError) as error:
            return f"with {label}, {error}"
        # A template may print the time, so the source's is rendered on both sides of this one.
        if ids != before and ids != trained(chat):
            return f"with {label}, it gives {contrast(ids, before, source)}"
    return ""
