"""Compare one reading of a tokenizer with the source's, on many kinds of text and on chats."""

import unicodedata
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

import tokenizers

from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools, assistant, user
from edgeproof.checks.probes import passage
from edgeproof.errors import InputError

Encode = Callable[[list[str]], list[list[int]]]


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
    "emoji": "\U0001f600 \U0001f469\u200d\U0001f4bb \u2764\ufe0f \U0001f1f3\U0001f1f4",
    "rare scripts": "\u0e2a\u0e27\u0e31\u0e2a \u13e3\u13b3\u13a9 \U00020bb7 \U00010348",
    "control characters": "a\x00b\x1b[0m\x7f\u200b\ufeff",
    "numbers": "1234567890 3.14159 1,000,000\n\n1.  2 \u0663\u0664 0x1F",
    "contractions in capitals": "I'M SURE THEY'LL say it\u2019s Tom's",
}
LEAD = "A"
"""It precedes every text but the chats and `STARTS`, so that a start's rule is found once."""


class Differences(NamedTuple):
    everyday: list[str]
    """In prose, code, other languages and chats."""
    unusual: list[str]


def rendered(tokenizer: Tokenizer) -> dict[str, str]:
    """Those of `CHATS` that its templates take."""
    texts = {}
    for kind, chat in CHATS.items() if tokenizer.templates else ():
        with suppress(InputError):
            texts[f"a chat with {kind}"] = tokenizer.render(*chat)
    return texts


def encoder(backend: tokenizers.Tokenizer) -> Encode:
    def encode(text: str) -> list[int]:
        with suppress(Exception):  # A character and the unknown token are both missing.
            return list(backend.encode(text, add_special_tokens=False).ids)
        return []

    return lambda texts: list(map(encode, texts))


def differences(encode: Encode, source: tokenizers.Tokenizer, chats: dict[str, str]) -> Differences:
    everyday = {
        "prose": passage("prose"),
        "code": passage("code"),
        "other languages": unicodedata.normalize("NFKC", passage("languages")),
    }
    added = [token.content for _, token in sorted(source.get_added_tokens_decoder().items())]
    added = added[:12] + added[12:][-12:]
    inner = everyday | UNUSUAL
    inner["a word right after a special token"] = "".join(f"{token}word" for token in added)
    inner["spaces beside a special token"] = " ".join(f"{token} word" for token in added)
    texts = chats | {kind: f"{LEAD} {text}" for kind, text in inner.items()} | STARTS

    def read(encode: Encode) -> dict[str, list[int]]:
        lead, *ids = encode([LEAD, *texts.values()])
        pairs = zip(texts, ids, strict=True)
        return {kind: each[len(lead) :] if kind in inner else each for kind, each in pairs}

    found = Differences([], [])
    actual = read(encode)
    for kind, expected in read(encoder(source)).items():
        if actual[kind] != expected:
            group = found.everyday if kind in everyday | chats else found.unusual
            group.append(f"{kind} ({contrast(actual[kind], expected, source)})")
    return found


def contrast(actual: list[int], expected: list[int], source: tokenizers.Tokenizer) -> str:
    """Where two lists of ids part, as the tokens that the model takes them for."""
    at = len(commonprefix([actual, expected]))

    def shown(ids: list[int]) -> list[str]:
        return [source.id_to_token(each) or f"unknown id {each}" for each in ids[at : at + 3]]

    return f"{shown(actual)} for {shown(expected)}"
