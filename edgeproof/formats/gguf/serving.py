"""What a server must be told, to give a model the prompts and the stops of its training."""

from contextlib import suppress
from typing import Any

from edgeproof.checkpoint.stop_strings import stop_strings
from edgeproof.checkpoint.template import undated
from edgeproof.checkpoint.tokenizer import Tokenizer, render, user
from edgeproof.checks.token_ids import CHATS, Chat
from edgeproof.errors import InputError
from edgeproof.records.evidence import Serving

FIXED: dict[str, Any] = {"bos_token": "", "eos_token": ""}
KEEPING_THOUGHTS = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
}
"""What llama-server gives a template by default."""


def serving_of(source: Tokenizer) -> Serving:
    return Serving(
        thinking=trained_thinking(source.template),
        drops_thoughts=_drops_thoughts(source),
        stop_strings=tuple(stop_strings(source)),
    )


def chats_for(source: Tokenizer) -> dict[str, Chat]:
    """Those of `CHATS` that mean to its template what they mean to a server.

    llama.cpp moves `reasoning_content` to wherever a template that lacks that key keeps thoughts.
    """
    answered = CHATS["earlier thoughts"].messages[:2]
    with suppress(InputError):
        if answered[-1]["reasoning_content"] in source.render(answered, answer=False):
            return CHATS
    return {kind: chat for kind, chat in CHATS.items() if kind != "earlier thoughts"}


def _drops_thoughts(source: Tokenizer) -> bool:
    def prompt(variables: dict[str, Any]) -> str:
        return render(undated(source.template or ""), *CHATS["earlier thoughts"], FIXED | variables)

    try:
        return prompt({}) != prompt(KEEPING_THOUGHTS)
    except InputError:
        return False


def trained_thinking(template: str | None) -> bool | None:
    """Whether the template thinks by default, or None if it has no such switch.

    Servers always set `enable_thinking`, so they must be told this.
    """

    def prompt(**switch: bool) -> str:
        return render(undated(template or ""), [user("a")], True, None, FIXED | switch)

    try:
        on = prompt(enable_thinking=True)
        off = prompt(enable_thinking=False)
        return None if on == off else prompt() != off
    except InputError:
        return None
