"""Compare one reading of a tokenizer with the source's, on many kinds of text and on chats."""

import unicodedata
from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

import tokenizers

from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools, assistant, user
from edgeproof.checks.probes import passage
from edgeproof.errors import InputError


class Chat(NamedTuple):
    messages: list[Message]
    answer: bool = True
    tools: Tools = None


_SYSTEM = {"role": "system", "content": "Answer briefly."}
_TURNS = [user("Name a river."), assistant("The Nile."), user("And a café on it?\nJust 1.")]
_TOWN = {"town": {"type": "string", "description": "Its name."}}
_WEATHER = {
    "name": "weather",
    "description": "Today's forecast.",
    "parameters": {"type": "object", "properties": _TOWN, "required": ["town"]},
}
_TOOLS = [{"type": "function", "function": _WEATHER}]
_CALL = {"name": "weather", "arguments": {"town": "Oslo"}}
_CALLED = [
    user("Will it rain in Oslo?"),
    assistant("") | {"tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}]},
    {"role": "tool", "content": "Showers", "tool_call_id": "call00001", "name": "weather"},
]
CHATS = {
    "a question": Chat(_TURNS[:1]),
    "an answered question": Chat(_TURNS[:2], answer=False),
    "several turns": Chat(_TURNS),
    "a system message": Chat([_SYSTEM, *_TURNS]),
    "earlier thoughts": Chat([_TURNS[0], _TURNS[1] | {"reasoning_content": "Africa."}, _TURNS[2]]),
    "tools": Chat([_SYSTEM, *_CALLED[:1]], tools=_TOOLS),
    "tools with no system message": Chat(_CALLED[:1], tools=_TOOLS),
    "a tool call": Chat(_CALLED, tools=_TOOLS),
}

STARTS = {
    "text that starts with neither a space nor a special token": "The end",
    "text that starts with a space": " The end",
    "text that starts with several spaces": "   The end",
}
UNUSUAL = {
    "text that is not in Unicode's composed form, NFC": "cafe\u0301 \u1112\u1161\u11ab \u212b",
    "full-width and other compatibility characters": "\uff21\uff0c \ufb01 x\u00b2 \u2026",
    "runs of spaces, tabs and line ends": "a  b   c\t\td \n\n\n e\r\n\r\nf  ",
    "spaces other than ASCII's": "a\u00a0b \u2003 c\u3000\u3000d\u2028e",
    "the character that stands for a space in tokens": "a\u2581b \u2581\u2581\u2581 c",
    "emoji": "\U0001f600 \U0001f469\u200d\U0001f4bb \u2764\ufe0f \U0001f1f3\U0001f1f4",
    "rare scripts": "\u0e2a\u0e27\u0e31\u0e2a \u13e3\u13b3\u13a9 \U00020bb7 \U00010348",
    "control characters": "a\x00b\x1b[0m\x7f\u200b\ufeff",
    "numbers": "1234567890 3.14159 1,000,000\n\n1.  2 \u0663\u0664 0x1F",
    "contractions in capitals": "I'M SURE THEY'LL say it\u2019s Tom's",
}
LEAD = "A"
"""It precedes every text but the chats and `STARTS`, so that a start's rule is found once."""


def rendered(tokenizer: Tokenizer) -> dict[str, str]:
    """Those of `CHATS` that its templates take."""
    texts = {}
    for kind, chat in CHATS.items() if tokenizer.templates else ():
        with suppress(InputError):
            texts[f"a chat with {kind}"] = tokenizer.render(*chat)
    return texts


def encoded(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    def encode(text: str) -> list[int]:
        with suppress(Exception):  # A character and the unknown token are both missing.
            return list(backend.encode(text, add_special_tokens=False).ids)
        return []

    return list(map(encode, texts))


class Texts:
    """What is compared with a source's tokenizer, by its kind."""

    def __init__(self, source: tokenizers.Tokenizer, chats: dict[str, str]) -> None:
        everyday = {
            "prose": passage("prose"),
            "code": passage("code"),
            "other languages": unicodedata.normalize("NFKC", passage("languages")),
        }
        added = [token.content for _, token in sorted(source.get_added_tokens_decoder().items())]
        added = added[:12] + added[12:][-12:]
        self.inner = (
            everyday
            | UNUSUAL
            | {
                "a word right after a special token": "".join(f"{token}word" for token in added),
                "spaces beside a special token": " ".join(f"{token} word" for token in added),
            }
        )
        self.source = source
        self.everyday = {*everyday, *chats}
        self.kinds = chats | {kind: f"{LEAD} {text}" for kind, text in self.inner.items()} | STARTS
        self.all = [LEAD, *self.kinds.values()]

    def differences(self, ids: list[list[int]]) -> tuple[list[str], list[str]]:
        """Where the ids of `all` are not the source's: in chats and everyday text, and the rest."""
        actual = self._by_kind(ids)
        expected = self._by_kind(encoded(self.source, self.all))
        found = {
            kind: f"{kind} ({contrast(actual[kind], expected[kind], self.source)})"
            for kind in self.kinds
            if actual[kind] != expected[kind]
        }
        everyday = [found.pop(kind) for kind in list(found) if kind in self.everyday]
        return everyday, list(found.values())

    def _by_kind(self, ids: list[list[int]]) -> dict[str, list[int]]:
        pairs = zip(self.kinds, ids[1:], strict=True)
        return {kind: each[len(ids[0]) :] if kind in self.inner else each for kind, each in pairs}


def contrast(actual: list[int], expected: list[int], source: tokenizers.Tokenizer) -> str:
    """Where two lists of ids part, as the tokens that the model takes them for."""
    at = len(commonprefix([actual, expected]))

    def shown(ids: list[int]) -> list[str]:
        return [source.id_to_token(each) or f"unknown id {each}" for each in ids[at : at + 3]]

    return f"{shown(actual)} for {shown(expected)}"
