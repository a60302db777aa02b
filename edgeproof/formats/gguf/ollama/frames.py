"""Learn a chat template from what it renders, in a form that Go's templates can follow.

A prompt is a row of slots, such as a question or a tool's result, with fixed text between them.
Chats of every shape are rendered with a mark in each slot. If the text between two kinds of slot
is always the same, but for a few `FLAGS`, that table is the template.
"""

import json
import re
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

from edgeproof.checkpoint.replies import THOUGHT_MARKS
from edgeproof.checkpoint.template import undated
from edgeproof.checkpoint.tokenizer import Message, Tokenizer
from edgeproof.errors import InputError

Place = Literal["first", "last question", "last message"]
PLACES: tuple[Place, ...] = ("first", "last question", "last message")
Thoughts = Literal["never", "late", "always"]
FLAGS = ("tools", "system", "late", "unthinking")
"""Tools are offered; a system prompt is given; the last question is past; thinking is off."""
SLOT = re.compile(r"Zq([a-z]+?)\d*qZ")
DATE = re.compile(r"Zd(.*?)dZ")
"""Stands for today's date, in the format that it holds."""

SHAPES = ("u", "su", "uau", "suau", "uauau", "suauau", "utu", "sutu", "utuau")
"""A letter for each message: system, user, assistant, or an assistant's with thoughts."""
TOOL_SHAPES = (
    *("u", "uau", "utu", "uauau"),
    *("ucr", "ubr", "udrr", "ukr", "ulr", "ucrcr", "ucrbr", "ucrkr", "ucrlr", "uaucr", "uaubr"),
    *("ucru", "ucrau", "ubrau", "udrrau", "ukrau", "ulrau", "ucrtu"),
    *("ucrcrau", "ucrbrau", "ucrkrau", "ucraucr"),
)
"""A call, two (d), one beside text (b), those two with thoughts (k, l), and a tool's result."""
RARE_SHAPES = ("au", "sau", "uasu", "suasu", "usu", "s")


class Unlearnable(Exception):
    """The text between two slots depends on more than the table can hold."""


@dataclass(frozen=True)
class Joint:
    """Where two slots meet."""

    before: str
    after: str
    flags: frozenset[str]


@dataclass(frozen=True)
class ToolStyle:
    """How a template writes tools, calls and results."""

    function_only: bool
    indent: int | None
    quotes_results: bool
    keeps_text: bool
    """Whether a message that has calls shows its text too."""
    call_slots: tuple[str, ...]
    result_slots: tuple[str, ...]
    place: Place = "first"
    before_system: bool = False


@dataclass(frozen=True)
class Frames:
    system_place: Place
    thoughts: Thoughts
    """Which turns keep their thoughts."""
    tools: ToolStyle | None = None
    joints: dict[Joint, str] = field(default_factory=dict)
    trimmed: dict[str, str] = field(default_factory=dict)
    """By slot: whether its ends lose "spaces" of every kind, or "newlines"."""
    cut_thoughts_at: str | None = None
    """The mark up to which an earlier answer's text is dropped."""

    @property
    def flags(self) -> list[str]:
        """The fewest of `FLAGS` that tell all joints apart."""
        needed = set(FLAGS)
        for flag in FLAGS:
            if _merged(self.joints, needed - {flag}) is not None:
                needed.remove(flag)
        return [flag for flag in FLAGS if flag in needed]

    @property
    def table(self) -> dict[Joint, str]:
        return _merged(self.joints, set(self.flags)) or {}


def learn_frames(source: Tokenizer, with_tools: bool, with_switch: bool) -> Frames:
    """The source's template as a table of joints. Raises Unlearnable if it is none.

    Tools are in it if they are asked for and can be learnt. `with_switch` adds thinking off.
    """
    renderer = _Renderer(source, with_switch)
    choices: tuple[Thoughts, ...] = ("never", "late", "always")
    candidates = [Frames(place, thoughts) for place, thoughts in product(PLACES, choices)]
    frames = _first_learnt(renderer, _with_tools(renderer, candidates)) if with_tools else None
    frames = frames or _first_learnt(renderer, candidates)
    if not frames:
        raise Unlearnable("its chat template frames each turn differently")
    for shape in RARE_SHAPES:
        frames = _learnt(renderer, frames, [(shape, 0)]) or frames
    for shape in TOOL_SHAPES if frames.tools else ():  # An app may stop offering its tools.
        frames = _learnt(renderer, frames, [(shape, 0), ("s" + shape, 0)]) or frames
    return replace(
        frames, trimmed=_trimmed(renderer, frames), cut_thoughts_at=_cut_thoughts_at(renderer)
    )


def _mark(slot: str, number: int = 0) -> str:
    return f"Zq{slot}{number}qZ"


def _tool(number: int) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "Any <text>, é."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": f"tool{number}", "description": "It's a tool.", "parameters": parameters}
    return {"type": "function", "function": function}


ARGUMENTS = {"key": "<é>", "more": [1, True]}
CALL_ID = "Zqid000qZ"
"""Mistral's templates insist on nine letters and digits."""


def _message(letter: str, number: int) -> Message:
    if letter in "su":
        role, slot = ("user", "question") if letter == "u" else ("system", "system")
        return {"role": role, "content": _mark(slot, number)}
    if letter == "r":
        named = {"name": _mark("tool"), "tool_call_id": CALL_ID}
        return {"role": "tool", "content": _mark("result", number), **named}
    message: Message = {"role": "assistant", "content": ""}
    if letter in "atbl":
        message["content"] = _mark("answer", number)
    if letter in "tkl":
        message["reasoning_content"] = _mark("thought", number)
    if letter in "cdbkl":
        function = {"name": _mark("name"), "arguments": ARGUMENTS}
        call = {"id": CALL_ID, "type": "function", "function": function}
        message["tool_calls"] = [call, call] if letter == "d" else [call]
    return message


class _Renderer:
    """The source's prompts as Ollama must make them, which adds the BOS that the file asks for."""

    def __init__(self, source: Tokenizer, with_switch: bool) -> None:
        self.source = source
        self.switches = (False, True) if with_switch else (False,)
        self.bos = source.decode(source.prefix, special=True)
        self.rendered: dict[tuple[str, int, bool], str | None] = {}

    def text(self, messages: list[Message], tools: int = 0, unthinking: bool = False) -> str | None:
        """The chat's prompt with so many tools, or None if the template rejects it."""
        switch = "{% set enable_thinking = false %}\n" if unthinking else ""
        source = copy(self.source)
        source.templates = {name: switch + undated(text) for name, text in source.templates.items()}
        source.template = source.templates["default"]
        try:
            text = source.render(messages, True, [_tool(each) for each in range(tools)] or None)
        except InputError:
            return None
        return text.removeprefix(self.bos)

    def shape(self, shape: str, tools: int, unthinking: bool = False) -> str | None:
        key = (shape, tools, unthinking)
        if key not in self.rendered:
            messages = [_message(letter, number) for number, letter in enumerate(shape)]
            self.rendered[key] = self.text(messages, tools, unthinking)
        return self.rendered[key]


def _with_json_marked(text: str, style: ToolStyle) -> str:
    for number in range(2):
        tool = _tool(number)["function"] if style.function_only else _tool(number)
        spelt = json.dumps(tool, ensure_ascii=False, indent=style.indent)
        text = text.replace(spelt, _mark("definition"))
    if style.quotes_results:
        text = re.sub(r'"(Zqresult\d+qZ)"', r"\1", text)
    return text.replace(json.dumps(ARGUMENTS, ensure_ascii=False), _mark("arguments"))


def _with_tools(renderer: _Renderer, candidates: list[Frames]) -> Iterator[Frames]:
    """Each candidate with each place for tools, if the template writes tools and calls as JSON."""
    text = renderer.shape("ucr", 1) or ""
    messages = [_message(letter, number) for number, letter in enumerate("ucr")]
    messages[-1]["content"] = 'a "b"'
    quotes_results = json.dumps('a "b"') in (renderer.text(messages, 1) or "")
    keeps_text = _mark("answer", 1) in (renderer.shape("ubr", 1) or "")
    for function_only, indent in product((False, True), (None, 2, 4)):
        style = ToolStyle(function_only, indent, quotes_results, keeps_text, (), ())
        slots = SLOT.findall(_with_json_marked(text, style))
        if not {"definition", "name", "arguments", "result"} <= set(slots):
            continue
        later = slots[slots.index("question") + 1 :]
        # A call may have its id after its arguments, and a result has one before or after it.
        end_of_call = later.index("arguments") + 1
        if later.count("id") == 2 and later[end_of_call] == "id":
            end_of_call += 1
        style = replace(
            style, call_slots=tuple(later[:end_of_call]), result_slots=tuple(later[end_of_call:])
        )
        for candidate, place, before in product(candidates, PLACES, (False, True)):
            yield replace(candidate, tools=replace(style, place=place, before_system=before))
        return


def _first_learnt(
    renderer: _Renderer, candidates: Iterator[Frames] | list[Frames]
) -> Frames | None:
    for candidate in candidates:
        cases = [(shape, 0) for shape in SHAPES]
        if candidate.tools:
            cases += product([*TOOL_SHAPES, *("s" + shape for shape in TOOL_SHAPES)], (1, 2))
        frames = _learnt(renderer, candidate, cases)
        if frames and frames.joints:
            return frames
    return None


def _learnt(renderer: _Renderer, frames: Frames, cases: list[tuple[str, int]]) -> Frames | None:
    """The frames with the joints of these chats, or None if one of them does not fit."""
    joints = dict(frames.joints)
    for (shape, tools), unthinking in product(cases, renderer.switches):
        text = renderer.shape(shape, tools, unthinking)
        if text is None:
            continue
        parts = SLOT.split(_with_json_marked(text, frames.tools) if frames.tools else text)
        slots = list(_slots(frames, shape, tools))
        if parts[1::2] != [slot.removeprefix("later ") for slot, _ in slots[:-1]]:
            return None
        given = {"tools": tools, "system": shape.startswith("s"), "unthinking": unthinking}
        before = "start"
        for (slot, late), between in zip(slots, parts[::2], strict=True):
            flags = frozenset(flag for flag, holds in (given | {"late": late}).items() if holds)
            if joints.setdefault(Joint(before, slot, flags), between) != between:
                return None
            before = slot
    return replace(frames, joints=joints)


def _slots(frames: Frames, shape: str, tools: int) -> Iterator[tuple[str, bool]]:
    """Each slot of a chat, and whether it follows the last question. template.jinja's twin."""

    def preamble(place: Place) -> list[str]:
        system = ["system"] if shape.startswith("s") and frames.system_place == place else []
        if not frames.tools or frames.tools.place != place:
            return system
        definitions = ["definition"] * tools
        return definitions + system if frames.tools.before_system else system + definitions

    last_question = shape.rfind("u")
    yield from ((slot, False) for slot in preamble("first"))
    for number, letter in enumerate(shape):
        late = number > last_question
        slots = []
        if number == last_question:
            slots += preamble("last question")
            slots += preamble("last message") if number == len(shape) - 1 else []
        slots += _slots_of(frames, _message(letter, number), number, late)
        yield from ((slot, late) for slot in slots)
    yield "end", True


def _slots_of(frames: Frames, message: Message, number: int, late: bool) -> list[str]:
    if message["role"] == "user":
        return ["question"]
    if message["role"] == "system":
        return ["later system"] if number else []
    if message["role"] == "tool":
        return list(frames.tools.result_slots) if frames.tools else []
    keeps_thoughts = frames.thoughts == "always" or (frames.thoughts == "late" and late)
    slots = []
    if message.get("reasoning_content") and keeps_thoughts:
        slots.append("thought")
    hidden = message.get("tool_calls") and frames.tools and not frames.tools.keeps_text
    if message["content"] and not hidden:
        slots.append("answer")
    for _ in message.get("tool_calls", ()):
        slots += frames.tools.call_slots if frames.tools else ()
    return slots


def _merged(joints: dict[Joint, str], flags: set[str]) -> dict[Joint, str] | None:
    """The joints with only these flags, or None if two would then disagree."""
    merged: dict[Joint, str] = {}
    for joint, text in joints.items():
        if merged.setdefault(replace(joint, flags=joint.flags & flags), text) != text:
            return None
    return merged


def _trimmed(renderer: _Renderer, frames: Frames) -> dict[str, str]:
    trimmed = {}
    places = {
        "system": ("su", 0, "content"),
        "question": ("u", 0, "content"),
        "answer": ("uau", 1, "content"),
    }
    if frames.thoughts == "always":
        places["thought"] = ("utu", 1, "reasoning_content")
    elif frames.tools:
        places["thought"] = ("ukr", 1, "reasoning_content")
    if frames.tools and not frames.tools.quotes_results:
        places["result"] = ("ucr", 2, "content")
    for slot, (shape, number, key) in places.items():
        messages = [_message(letter, at) for at, letter in enumerate(shape)]
        tools = int("r" in shape)
        mark = messages[number][key]
        bare = renderer.text(messages, tools)
        if not bare or mark not in bare:
            continue
        messages[number][key] = f"\n {mark} \n"
        padded = renderer.text(messages, tools)
        kept = {"spaces": mark, "newlines": f" {mark} ", "": f"\n {mark} \n"}
        found = [name for name, text in kept.items() if padded == bare.replace(mark, text)]
        if not found:
            raise Unlearnable(f"its chat template rewrites the {slot}'s text")
        if found[0]:
            trimmed[slot] = found[0]
    return trimmed


def _cut_thoughts_at(renderer: _Renderer) -> str | None:
    messages = [_message(letter, at) for at, letter in enumerate("uau")]
    bare = renderer.text(messages)
    answer = messages[1]["content"]
    for opening, closing in THOUGHT_MARKS:
        messages[1]["content"] = f"{opening}\nHm.\n{closing}\n\n{answer}"
        if renderer.text(messages) == bare:
            return closing
    return None
