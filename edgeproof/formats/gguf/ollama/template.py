"""A chat template restated in Go's language, which is all that Ollama has before 0.30."""

import re
from calendar import month_abbr, month_name

from jinja2 import Environment, PackageLoader, StrictUndefined

from edgeproof.checkpoint.replies import THOUGHT_MARKS
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.example import takes_tools
from edgeproof.formats.gguf.ollama.frames import DATE, Frames, Joint, Unlearnable, learn_frames
from edgeproof.formats.gguf.ollama.tools import Tool, spellings
from edgeproof.formats.gguf.serving import trained_thinking

FLAG_ORDER = ("tools", "system", "unthinking", "late")
"""In which template.jinja joins them."""
PLAIN_MARK = re.compile(r"[!#-z|~]+")
"""What may stand in a Modelfile's template as it is."""
DATE_PARTS = {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}
"""Where each is in Ollama's currentDate, which reads 2026-12-31."""
MONTHS = {"%b": month_abbr, "%B": month_name}


def quoted(text: str) -> str:
    """A string of Go's, in ASCII: Ollama drops from a Modelfile whatever it cannot print."""
    escaped = text.encode("unicode_escape").decode().replace('"', r"\"")
    # To Go, \xe9 is a byte. And three quotes would end the Modelfile's own string.
    escaped = re.sub(r"\\\\|\\x", lambda found: r"\u00" if found[0] == r"\x" else found[0], escaped)
    return '"' + re.sub(r'\\"(?=\\"|$)', r"\\x22", escaped) + '"'


def _printed(text: str) -> str:
    """The actions that print a joint's text, with today's date where it has one."""
    actions = []
    for at, part in enumerate(DATE.split(text)):
        pieces = re.split("(%.)", part) if at % 2 else [part]
        for index, piece in enumerate(pieces):
            if index % 2:
                actions.append(_date_part(piece))
            elif piece:
                actions.append(f"{{{{ {quoted(piece)} }}}}")
    return "".join(actions)


def _date_part(code: str) -> str:
    if code in DATE_PARTS:
        return f"{{{{ slice currentDate {DATE_PARTS[code]} }}}}"
    if code not in MONTHS:
        raise Unlearnable(f"its chat template prints the time as {code}, which Ollama cannot")
    return "".join(
        f'{{{{ if eq (slice currentDate 5 7) "{month:02}" }}}}{MONTHS[code][month]}{{{{ end }}}}'
        for month in range(1, 13)
    )


# Go's templates use braces too.
TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""),
    variable_start_string="<<",
    variable_end_string=">>",
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(quoted=quoted, printed=_printed)


def restate(source: Tokenizer, tools: list[Tool]) -> str:
    """The source's template in Go, which spells `tools` as training did. Raises Unlearnable."""
    thinking = trained_thinking(source.template)
    marks = [pair for pair in THOUGHT_MARKS if pair[1] in (source.template or "")]
    frames = learn_frames(source, takes_tools(source), with_switch=bool(thinking))
    call_mark = _call_mark(frames)
    if frames.tools and not call_mark:
        frames = learn_frames(source, False, with_switch=bool(thinking))
    joints: dict[str, list[str]] = {}
    for joint, text in _with_system_as_question(frames).items():
        flags = "".join(f" {flag}" for flag in FLAG_ORDER if flag in joint.flags)
        joints.setdefault(text, []).append(f"{joint.before}>{joint.after}{flags}")
    text = TEMPLATES.get_template("template.jinja").render(
        frames=frames,
        flags=frames.flags,
        joints=joints,
        call_mark=call_mark,
        thought_marks=marks[0] if marks and thinking is not False else None,
        spellings=spellings(tools, frames.tools.function_only) if frames.tools else [],
        spaces={"newlines": {1: ["\n"]}, "spaces": _spaces_by_size()},
    )
    return text.rstrip("\n")


def _with_system_as_question(frames: Frames) -> dict[Joint, str]:
    """The table of joints, with a place for a system prompt.

    Where a template takes no system prompt, it opens the first question, as in llama.cpp.
    """
    table = frames.table
    if any(joint.after == "system" for joint in table):
        return table
    opening = {}
    for joint, text in table.items():
        if (joint.before, joint.after) == ("start", "question"):
            opening[Joint("start", "system", joint.flags)] = text
            opening[Joint("system", "question", joint.flags)] = "\n"
    return table | opening


def _call_mark(frames: Frames) -> str | None:
    """What the model writes first in a call. Ollama takes "{" to mean that there is no mark."""
    if not frames.tools:
        return None
    flags = frozenset({"tools", "late"})
    calling = frames.joints.get(Joint("question", frames.tools.call_slots[0], flags), "")
    answering = frames.joints.get(Joint("question", "end", flags), "")
    # Some templates end the prompt with an empty thought, which an earlier turn lacks.
    while not calling.startswith(answering):
        answering = answering[:-1]
    written = calling[calling.rfind("<", 0, len(answering)) :] if answering.endswith("<") else None
    mark = (written or calling[len(answering) :]).partition("{")[0].strip()
    if not mark:
        return '{{ "" }}'
    return mark if PLAIN_MARK.fullmatch(mark) else None


def _spaces_by_size() -> dict[int, list[str]]:
    """What Jinja's `trim` removes, by its length in UTF-8."""
    sizes: dict[int, list[str]] = {}
    for character in filter(str.isspace, map(chr, range(0x3001))):
        sizes.setdefault(len(character.encode()), []).append(character)
    return sizes
