"""Ollama's files. It has no Jinja, so the template is restated in Go's, from what it renders."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from edgeproof.checkpoint.files import write_json
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.errors import InputError
from edgeproof.formats.gguf.traits import MODELFILE

MARK = "Zq{}qZ"
# Go's templates use braces too.
TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""),
    variable_start_string="<<",
    variable_end_string=">>",
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(quoted=lambda text: json.dumps(text, ensure_ascii=False))


@dataclass(frozen=True)
class Frame:
    """The text around a conversation's messages."""

    start: str
    before_system: str
    after_system: str
    before_answer: str
    before_question: str
    end: str


def write_modelfile(source: Tokenizer, file: Path, context: int) -> None:
    """Ollama reads `template` and `params` instead when it pulls from the Hub."""
    texts = (source.decode([token], special=True) for token in source.stop_ids)
    stops = [text for text in texts if text.strip() and text.isprintable() and '"' not in text]
    frame, template = _frame(source), None
    if frame:
        template = TEMPLATES.get_template("template.jinja").render(frame=frame).rstrip("\n")
        file.with_name("template").write_text(template, encoding="utf-8")
    text = TEMPLATES.get_template("Modelfile.jinja").render(
        file=file.name, template=template, chats=bool(source.template), stops=stops, context=context
    )
    file.with_name(MODELFILE).write_text(text, encoding="utf-8")
    write_json(file.with_name("params"), {"stop": stops})


def _frame(source: Tokenizer) -> Frame | None:
    """None unless every turn is framed alike."""
    alone, several = (_around(source, ["user", "assistant"] * n + ["user"]) for n in (0, 2))
    if not alone or not several:
        return None
    start, before_answer, before_question, *later, end = several
    if alone != [start, end] or later != [before_answer, before_question]:
        return None
    system = _around(source, ["system", "user"])
    if not system or system[-1] != end:  # It opens the first question, as in llama.cpp.
        system = [start, "\n"]
    return Frame(start, system[0], system[1], before_answer, before_question, end)


def _around(source: Tokenizer, roles: list[str]) -> list[str] | None:
    messages = [{"role": role, "content": MARK.format(at)} for at, role in enumerate(roles)]
    with suppress(InputError):
        # Ollama adds the BOS that the file asks for.
        text = source.render(messages).removeprefix(source.decode(source.prefix, special=True))
        parts = re.split(MARK.format(r"(\d)"), text)
        if source.template and parts[1::2] == [str(at) for at in range(len(roles))]:
            return parts[::2]
    return None
