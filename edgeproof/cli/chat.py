"""Talk to an artifact in its own runtime."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import edgeproof
from edgeproof.data.messages import Message
from edgeproof.data.tools import read_tools
from edgeproof.errors import InputError
from edgeproof.formats.locate import encoding_beside, locate
from edgeproof.text.locations import typed_path
from edgeproof.text.names import printable
from edgeproof.workspace import Workspace


def _check_writes_text(path: Path) -> None:
    encoding = encoding_beside(typed_path(path))
    if encoding:
        raise InputError(
            f"{path} is {encoding.noun}, which cannot chat. Open it with edgeproof.load."
        )


def in_browser(path: Path, system: str | None) -> None:
    _check_writes_text(path)
    traits, file = locate(typed_path(path))
    if traits.name != "onnx":
        raise InputError(
            f"--browser is for ONNX folders, and {file.parent} is {traits.name}. "
            "Convert with onnx-q4."
        )
    traits.check_installed()
    from edgeproof.formats.onnx.running.page import serve_chat

    serve_chat(traits.folder_of(file), file, Workspace.open().folder("tools"), system)


def in_terminal(
    path: Path, system: str | None, prompt: str | None, tools_file: Path | None, max_tokens: int
) -> None:
    """After the model has called tools, each of the next lines is the result of one call."""
    _check_writes_text(path)
    tools = read_tools(typed_path(tools_file)) if tools_file else None
    logging.disable(logging.WARNING)  # Importing torchao warns of its own deprecations.
    try:
        model = edgeproof.load(path)
    finally:
        logging.disable(logging.NOTSET)
    opening = [{"role": "system", "content": system}] if system else []
    if system:
        length = len(model.encode([*opening, {"role": "user", "content": ""}], tools=tools))
        if length >= model.context:
            raise InputError(
                f"With this system prompt an empty chat takes {length} tokens, and the context "
                f"holds {model.context}. Shorten the system prompt."
            )
    turns: list[Message] = []
    calls: list[dict[str, Any]] = []

    def typed() -> Iterator[str]:
        while (line := _line(calls[0]["function"]["name"] if calls else "")) is not None:
            yield line

    for line in typed() if prompt is None else [prompt]:
        turns.append(_result(calls.pop(0), line) if calls else {"role": "user", "content": line})
        if calls:
            continue
        while len(model.encode(opening + turns, tools=tools)) > model.context * 3 // 4:
            if not _forget_first_exchange(turns):
                break
        answer = ""
        for piece in model.stream(opening + turns, tools=tools, max_tokens=max_tokens):
            answer += piece
            print(printable(piece), end="", flush=True)
        print()
        turns.append(model.parse(answer, opening + turns, tools=tools))
        if not tools:  # A template that takes no tools would drop a call from the chat.
            turns[-1] = {"role": "assistant", "content": answer}
        calls += turns[-1].get("tool_calls", ())


def _result(call: dict[str, Any], text: str) -> Message:
    name = call["function"]["name"]
    return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text}


def _forget_first_exchange(turns: list[Message]) -> bool:
    """False if there is no other."""
    questions = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
    if len(questions) < 2:
        return False
    del turns[: questions[1]]
    return True


def _line(tool: str) -> str | None:
    """The next line that is not blank, or None at the end of the input."""
    cue = f"result of {printable(tool)}> " if tool else "> "
    while True:
        try:
            line = input(cue if sys.stdin.isatty() else "")
        except EOFError:
            return None
        if line.strip():
            return line
