"""Talk to an artifact in its own runtime."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import edgeproof
from edgeproof.formats.locate import locate
from edgeproof.text.locations import typed_path
from edgeproof.text.names import printable
from edgeproof.workspace import Workspace


def in_browser(path: Path, system: str | None) -> None:
    traits, file = locate(typed_path(path))
    traits.serve_chat(file, Workspace.open().folder("tools"), system)


def in_terminal(
    path: Path, system: str | None, prompt: str | None, tools: Path | None, max_tokens: int
) -> None:
    logging.disable(logging.WARNING)  # Importing torchao warns of its own deprecations.
    model, turns = edgeproof.load(path), []
    opening = [{"role": "system", "content": system}] if system else []
    for question in _typed() if prompt is None else [prompt]:
        turns.append({"role": "user", "content": question})
        while len(turns) > 1 and len(model.encode(opening + turns)) > model.context * 3 // 4:
            del turns[:2]
        answer = ""
        for piece in model.stream(opening + turns, max_tokens=max_tokens):
            answer += piece
            print(printable(piece), end="", flush=True)
        print()
        turns.append({"role": "assistant", "content": answer})


def _typed() -> Iterator[str]:
    while True:
        try:
            question = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if question.strip():
            yield question
