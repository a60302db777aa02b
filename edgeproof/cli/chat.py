"""Talk to an artifact in its own runtime."""

import logging
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from edgeproof import formats
from edgeproof.config.pipeline import DEFAULT_CONTEXT
from edgeproof.errors import InputError
from edgeproof.formats.locate import locate
from edgeproof.text.locations import typed_path
from edgeproof.text.names import printable
from edgeproof.workspace import Workspace


def in_browser(path: Path) -> None:
    traits, file = locate(typed_path(path))
    traits.serve_chat(file, Workspace.open().folder("tools"))


def in_terminal(path: Path, prompt: str | None, max_tokens: int) -> None:
    traits, file = locate(typed_path(path))
    traits.check_installed()
    folder = traits.folder_of(file)
    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"{folder} has no tokenizer.json. Copy the model's beside {file.name}.")
    logging.disable(logging.WARNING)  # Importing torchao warns of its own deprecations.
    from tokenizers.decoders import DecodeStream

    from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
    from edgeproof.checks.decoding import greedy_tokens

    tokenizer, runner = Tokenizer(folder), formats.get(traits.name).load(file, DEFAULT_CONTEXT)
    stops, history = {*runner.stop_ids, *tokenizer.stop_ids}, []
    for question in _typed() if prompt is None else [prompt]:
        history.append(user(question))
        while len(history) > 1 and len(tokenizer.chat(history)) > runner.context * 3 // 4:
            del history[:2]
        tokens = tokenizer.chat(history)
        if not 0 < len(tokens) < runner.context:
            raise InputError(
                f"The prompt has {len(tokens)} tokens; give 1 to {runner.context - 1}."
            )
        stream, answer = DecodeStream(skip_special_tokens=True), ""
        for token in islice(greedy_tokens(runner, tokens, stops), max_tokens):
            answer += (piece := stream.step(tokenizer.backend, token) or "")
            print(printable(piece), end="", flush=True)
        print()
        history.append(assistant(answer))


def _typed() -> Iterator[str]:
    while True:
        try:
            question = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if question.strip():
            yield question
