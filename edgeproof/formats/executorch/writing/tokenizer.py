"""Tokenizer files that ExecuTorch's runner reads with the training's ids."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import SETTINGS, Tokenizer, write_settings
from edgeproof.checks.token_ids import encoded, rendered
from edgeproof.formats.executorch.writing.template import self_contained
from edgeproof.formats.executorch.writing.tokenizer_rules import restated


def write_for_runner(source: Tokenizer, folder: Path) -> None:
    """Rewrite the folder's copies of the source's files."""
    backend = source.backend
    file = json.loads(source.backend.to_str())
    changed = restated(file, bool(source.templates))
    if changed != file:
        backend = tokenizers.Tokenizer.from_str(json.dumps(changed))
        backend.save(str(folder / "tokenizer.json"))
    templates = self_contained(source.templates, source.special, _lead(source, backend))
    write_settings(folder, read_json(source.path.with_name(SETTINGS)), templates)


def _lead(source: Tokenizer, backend: tokenizers.Tokenizer) -> str:
    """The space that the source puts before a chat's first word, which the template must write."""
    chats = list(rendered(source).values())
    expected = encoded(source.backend, chats)
    fitting = (
        lead
        for lead in ("", " ", "▁")
        if encoded(backend, [lead + chat for chat in chats]) == expected
    )
    return next(fitting, "")


@contextmanager
def for_runner(source: Tokenizer) -> Iterator[Tokenizer]:
    """The tokenizer as it would be shipped, in a temporary folder."""
    with TemporaryDirectory() as name:
        shutil.copytree(source.path.parent, name, dirs_exist_ok=True)
        write_for_runner(source, Path(name))
        yield Tokenizer(Path(name))
