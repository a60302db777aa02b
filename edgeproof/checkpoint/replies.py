"""A model's answer as an app sees it: its thoughts, its text and its tool calls.

Calls are read by transformers' own response parser, which `transformers serve` uses too. It is
given each family's syntax, and the marks in an answer say which that is.
"""

import json
import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_parsing import parse_response

from edgeproof.checkpoint.tokenizer import Message, Tokenizer, Tools, assistant, user
from edgeproof.errors import InputError

THOUGHT_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
NAME = r"(?P<name>[\w.:-]+?)"
NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
Field = dict[str, Any]
"""One field of a `response_template`."""

SYNTAXES: dict[str, Field] = {
    "Qwen3.5": {
        "open_pattern": rf"<tool_call>\s*<function={NAME}>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": NAMED,
    },
    "Gemma 4": {
        "open_pattern": rf"<\|tool_call>call:{NAME}(?=\{{)",
        "close_pattern": r"<tool_call\|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": NAMED,
    },
    "FunctionGemma": {
        "open_pattern": rf"<start_function_call>call:{NAME}(?=\{{)",
        "close_pattern": "<end_function_call>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [["<escape>", "<escape>"]]},
        "transform": NAMED,
    },
    "LFM2": {
        "open_pattern": r"<\|tool_call_start\|>",
        "close_pattern": r"<\|tool_call_end\|>",
        "content": "python-call-list",
    },
    "Ministral 3": {
        "open_pattern": rf"\[TOOL_CALLS\]{NAME}(\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|\Z",
        "content": "json",
        "transform": NAMED,
    },
    "Mistral": {"open_pattern": r"\[TOOL_CALLS\]", "close_pattern": r"\Z", "content": "json"},
    "Hermes": {"open_pattern": "<tool_call>", "close_pattern": "</tool_call>", "content": "json"},
    "Granite 3 and Phi-4": {
        "open_pattern": r"<\|tool_call\|>",
        "close_pattern": r"<\|/tool_call\|>|\Z",
        "content": "json",
    },
}
BARE_JSON: Field = {
    "open_pattern": r'\A\s*(<\|python_tag\|>)?(?=\[?\s*\{\s*"(name|type|function)")',
    "close_pattern": r"\Z",
    "content": "json",
}
"""Llama 3's. With no mark to tell it from a record, it counts only where tools were offered."""
CALL_FIELDS = {"id", "type", "function", "name", "arguments", "parameters"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    content: str
    thoughts: str = ""
    calls: tuple[Call, ...] = ()
    syntax: str | None = None
    """Whose way of writing calls it has. With no `calls`, they are malformed."""

    def message(self) -> Message:
        """The assistant's message, as chat templates take it."""
        message = assistant(self.content)
        if self.thoughts:
            message["reasoning_content"] = self.thoughts
        if self.calls:
            # Mistral's templates insist on ids of nine letters and digits.
            message["tool_calls"] = [
                {"id": f"call{number:05}", "type": "function", "function": vars(call)}
                for number, call in enumerate(self.calls, 1)
            ]
        return message


class ReplyParser:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.syntaxes = dict(SYNTAXES)
        own = _own_syntax(tokenizer)
        if own:
            self.syntaxes["its template"] = own

    def parse(self, text: str, prompt: str = "", tools: Tools = None) -> Reply:
        """`text` has its special tokens, and no stop token. `prompt` may have opened a thought."""
        thoughts, said = split_thoughts(text, prompt)
        reply = Reply(said.strip(), thoughts.strip())
        syntaxes = self.syntaxes | ({"bare JSON": BARE_JSON} if tools else {})
        for name, field in syntaxes.items():
            if re.search(field["open_pattern"], said):
                return self._whole_calls(replace(reply, syntax=name), field, tools)
        return reply

    def _whole_calls(self, reply: Reply, field: Field, tools: Tools) -> Reply:
        """The reply with its calls parsed, unless that leaves the start of another in its text."""
        parsed = _with_calls(reply, field, tools)
        marks = (each["open_pattern"] for each in self.syntaxes.values())
        if any(re.search(mark, parsed.content) for mark in marks):
            return reply
        return parsed


def starts_thought(text: str, prompt: str = "") -> bool:
    """Whether an answer opens with a thought, or its prompt has opened one."""
    return any(_opens(text, prompt, opening) for opening, _ in THOUGHT_MARKS)


def _opens(text: str, prompt: str, opening: str) -> bool:
    return prompt.rstrip().endswith(opening) or text.lstrip().startswith(opening)


def split_thoughts(text: str, prompt: str = "") -> tuple[str, str]:
    """The thoughts, and what follows them. After a thought that never ends, nothing does."""
    for opening, closing in THOUGHT_MARKS:
        # Some models leave out the opening mark.
        if _opens(text, prompt, opening) or closing in text:
            thoughts, _, said = text.lstrip().removeprefix(opening).partition(closing)
            return thoughts, said
    return "", text


def _with_calls(reply: Reply, field: Field, tools: Tools) -> Reply:
    """The reply with its calls taken out of its text, or as it was if one is malformed."""
    last_call = list(re.finditer(field["open_pattern"], reply.content))[-1]
    if not re.search(field["close_pattern"], reply.content[last_call.end() :]):
        return reply  # The parser would close it.
    fields = {
        "calls": field | {"repeats": True},
        "content": {"content": "text", "repeats": True, "join": "\n"},
    }
    template = {"start_anchor": "\0", "fields": fields}
    try:
        parsed = parse_response(reply.content, template, prefix="", tools=tools)
        regions = [each if isinstance(each, list) else [each] for each in parsed.get("calls", [])]
        values = [value for region in regions for value in region]
        calls = tuple(map(_call, values))
    except (ValueError, RecursionError):
        return reply
    if field is BARE_JSON and any(value.keys() - CALL_FIELDS for value in values):
        return reply  # It is a record that happens to have a name.
    return replace(reply, content=parsed.get("content", "").strip(), calls=calls)


def _call(value: Any) -> Call:
    match value:
        case {"function": dict(function)}:
            return _call(function)
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            arguments = json.loads(given) if isinstance(given, str) else given
            if isinstance(arguments, dict):
                return Call(name, arguments)
        case {"name": str(name)} if len(value) == 1:
            return Call(name, {})
    raise ValueError("a call is a name and an object of arguments")


def _own_syntax(tokenizer: Tokenizer) -> Field | None:
    """The marks that a template of no known family puts around a call's JSON."""
    function = {"name": "probe", "arguments": {"key": "value"}}
    call = {"id": "call00001", "type": "function", "function": function}
    tools = [
        {"type": "function", "function": {"name": "probe", "description": "", "parameters": {}}}
    ]
    try:
        plain = tokenizer.render([user("a"), assistant("")], False, tools)
        calling = tokenizer.render(
            [user("a"), assistant("") | {"tool_calls": [call]}], False, tools
        )
    except InputError:
        return None
    added = calling[len(commonprefix([plain, calling])) :]
    before, found, after = added.partition(json.dumps(function))
    if not tokenizer.templates or not found:
        return None
    # The turn's end may start as the mark does, so the mark is sought in the whole text.
    opening = re.search(r"(<[^<>]+>|\[[^\[\]]+\]|[^\s>\]]+)\s*\Z", calling[: -len(found + after)])
    if not before.strip() or not opening:
        return None
    for stop in tokenizer.stop_ids:
        after = after.partition(tokenizer.decode([stop], special=True))[0]
    return {
        "open_pattern": re.escape(opening[1]),
        "close_pattern": re.escape(after.strip()) or r"\Z",
        "content": "json",
    }
