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
from edgeproof.checks.token_ids import Texts, contrast, encoded, rendered
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch.running.native_tokenizer import run_native
from edgeproof.formats.executorch.writing.template import self_contained
from edgeproof.formats.executorch.writing.tokenizer_rules import restated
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


def refuse_unreadable(source: Tokenizer) -> None:
    if not isinstance(source.backend.model, tokenizers.models.BPE):
        fault = f"it has only BPE, and this is {type(source.backend.model).__name__}"
    else:
        with for_runner(source) as shipped:
            fault, _ = _compare(shipped, source)
    if fault:
        raise InputError(
            f"ExecuTorch's runner cannot use this model's tokenizer: {fault}. "
            "Choose an ONNX, AWQ or pt2 recipe."
        )


def check_native(shipped: Tokenizer, source: Tokenizer) -> Measurement:
    """Chats and everyday text must agree. Any other text that does not is stated."""
    fault, unusual = _compare(shipped, source)
    if fault:
        return confirm("runtime", NAME, False, fault)
    unusual += _shortcuts(shipped)
    detail = f"it differs on: {'; '.join(unusual)}" if unusual else ""
    return Measurement(gate="runtime", name=NAME, status="passed", detail=detail)


def _compare(shipped: Tokenizer, source: Tokenizer) -> tuple[str, list[str]]:
    """What is wrong, if anything, and the unusual text on which the runner differs."""
    texts, sentence = Texts(source.backend, rendered(shipped)), source.encode(SENTENCE)
    try:
        ids, decoded = run_native(shipped.path, texts.all, sentence)
    except RunnerError as error:
        return f"it does not load ({error})", []
    everyday, unusual = texts.differences(ids)
    if everyday:
        return f"it differs on {everyday[0]}", []
    if decoded.strip() != source.decode(sentence).strip():
        return f"it writes {decoded!r} for {SENTENCE!r}", []
    return "", unusual


def _shortcuts(shipped: Tokenizer) -> list[str]:
    """The runner looks a piece up before it merges, and so finds tokens that no merge makes."""
    backend = shipped.backend
    added = backend.get_added_tokens_decoder()
    vocabulary = sorted(
        (i, token) for token, i in backend.get_vocab(False).items() if i not in added
    )
    unmade = [i for i, token in vocabulary if len(backend.model.tokenize(token)) > 1]
    texts = [shipped.decode([i]) for i in unmade]
    pairs = zip(
        run_native(shipped.path, texts, [])[0] if texts else [],
        encoded(backend, texts),
        strict=True,
    )
    found = [contrast(ours, theirs, backend) for ours, theirs in pairs if ours != theirs]
    return [f"the text of {len(found)} rare token(s), standing alone ({found[0]})"] if found else []
