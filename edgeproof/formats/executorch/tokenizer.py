"""Tokenizer files that ExecuTorch's runner reads with the training's ids, and the check of that."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import SETTINGS, Tokenizer, write_settings
from edgeproof.checks.token_ids import contrast, differences, encoder, rendered
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch.native import run_native
from edgeproof.formats.executorch.rules import restated
from edgeproof.formats.executorch.template import self_contained
from edgeproof.records.evidence import Measurement, confirm

NAME = "the runner's tokenizer gives the source's ids"
SENTENCE = "Two words, or three"


def write_for_runner(source: Tokenizer, folder: Path) -> None:
    """Rewrite the folder's copies of the source's files."""
    backend, file = source.backend, json.loads(source.backend.to_str())
    if (changed := restated(file, bool(source.templates))) != file:
        backend = tokenizers.Tokenizer.from_str(json.dumps(changed))
        backend.save(str(folder / "tokenizer.json"))
    templates = self_contained(source.templates, source.special, _lead(source, backend))
    write_settings(folder, read_json(source.path.with_name(SETTINGS)), templates)


def _lead(source: Tokenizer, backend: tokenizers.Tokenizer) -> str:
    """The space that the source puts before a chat's first word, which the template must write."""
    chats = list(rendered(source).values())
    expected = encoder(source.backend)(chats)
    fitting = (
        lead
        for lead in ("", " ", "▁")
        if encoder(backend)([lead + chat for chat in chats]) == expected
    )
    return next(fitting, "")


@contextmanager
def for_runner(source: Tokenizer) -> Iterator[Tokenizer]:
    """The tokenizer as it would be shipped, in a temporary folder."""
    with TemporaryDirectory() as name:
        shutil.copytree(source.path.parent, name, dirs_exist_ok=True)
        write_for_runner(source, Path(name))
        yield Tokenizer(Path(name))


def refuse_unreadable(source: Tokenizer) -> None:
    if not isinstance(source.backend.model, tokenizers.models.BPE):
        fault = f"it has only BPE, and this is {type(source.backend.model).__name__}"
    else:
        with for_runner(source) as shipped:
            found = check_native(shipped, source)
        fault = found.detail if found.status == "failed" else ""
    if fault:
        raise InputError(
            f"ExecuTorch's runner cannot use this model's tokenizer: {fault}. "
            "Choose an ONNX, AWQ or pt2 recipe."
        )


def check_native(shipped: Tokenizer, source: Tokenizer) -> Measurement:
    """Chats and everyday text must agree. Any other text that does not is stated."""
    shortcuts, decoded = _shortcuts(source), ""
    taken: list[list[int]] = []

    def encode(texts: list[str]) -> list[list[int]]:
        nonlocal decoded, taken
        ids, decoded = run_native(shipped.path, texts + shortcuts, source.encode(SENTENCE))
        taken = ids[len(texts) :]
        return ids[: len(texts)]

    try:
        found = differences(encode, source.backend, rendered(shipped))
    except RunnerError as error:
        return confirm("runtime", NAME, False, f"it does not load ({error})")
    if found.everyday:
        return confirm("runtime", NAME, False, f"it differs on {found.everyday[0]}")
    if decoded.strip() != source.decode(source.encode(SENTENCE)).strip():
        return confirm("runtime", NAME, False, f"it writes {decoded!r} for {SENTENCE!r}")
    # Against the shipped rules, since what they change is in the list already.
    pairs = zip(taken, encoder(shipped.backend)(shortcuts), strict=True)
    if whole := [
        contrast(ours, theirs, source.backend) for ours, theirs in pairs if ours != theirs
    ]:
        found.unusual.append(f"{len(whole)} rare tokens' text when it stands alone ({whole[0]})")
    detail = f"it differs on: {'; '.join(found.unusual)}" if found.unusual else ""
    return Measurement(gate="runtime", name=NAME, status="passed", detail=detail)


def _shortcuts(source: Tokenizer) -> list[str]:
    """The text of the tokens that no merge makes. The runner looks a piece up before it merges."""
    model, added = source.backend.model, source.backend.get_added_tokens_decoder()
    vocabulary = sorted((i, token) for token, i in source.backend.get_vocab(False).items())
    unmade = [i for i, token in vocabulary if i not in added and len(model.tokenize(token)) > 1]
    return [source.decode([i]) for i in unmade]
