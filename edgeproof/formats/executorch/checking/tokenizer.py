"""The runner's own tokenizer gives the training's ids, and decodes them."""

import tokenizers

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.prompts import check_ids
from edgeproof.checks.token_ids import Texts, contrast, encoded, rendered
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch.running.native_tokenizer import run_native
from edgeproof.formats.executorch.writing.tokenizer import for_runner
from edgeproof.records.evidence import Measurement, confirm

NAME = "the runner's tokenizer gives the source's ids"
SENTENCE = "Two words, or three"


def refuse_unreadable(source: Tokenizer) -> None:
    if not isinstance(source.backend.model, tokenizers.models.BPE):
        fault = f"it has only BPE, and this is {type(source.backend.model).__name__}"
    else:
        with for_runner(source) as shipped:
            found = check_native(shipped, source, whole_vocabulary=False)
        fault = found.detail if found.status == "failed" else ""
    if fault:
        raise InputError(
            f"ExecuTorch's runner cannot use this model's tokenizer: {fault}. "
            "Choose an ONNX, AWQ or pt2 recipe."
        )


def check_native(
    shipped: Tokenizer, source: Tokenizer, whole_vocabulary: bool = True
) -> Measurement:
    """With `whole_vocabulary`, single tokens that it reads otherwise are stated too."""
    texts = Texts(source.backend, rendered(shipped))
    sentence = source.encode(SENTENCE)
    try:
        ids, decoded = run_native(shipped.path, texts.all, sentence)
    except RunnerError as error:
        return confirm("runtime", NAME, False, f"it does not load ({error})")
    found = check_ids(NAME, texts, ids, _shortcuts(shipped) if whole_vocabulary else [])
    if found.status == "passed" and decoded.strip() != source.decode(sentence).strip():
        return confirm("runtime", NAME, False, f"it writes {decoded!r} for {SENTENCE!r}")
    return found


def _shortcuts(shipped: Tokenizer) -> list[str]:
    """A note on the tokens that no merge makes, which the runner finds since it looks up first."""
    backend = shipped.backend
    added = backend.get_added_tokens_decoder()
    unmade = sorted(
        token
        for piece, token in backend.get_vocab(False).items()
        if token not in added and len(backend.model.tokenize(piece)) > 1
    )
    if not unmade:
        return []
    texts = [shipped.decode([token]) for token in unmade]
    native, _ = run_native(shipped.path, texts, [])
    pairs = zip(native, encoded(backend, texts), strict=True)
    found = [contrast(ours, theirs, backend) for ours, theirs in pairs if ours != theirs]
    return [f"the text of {len(found)} rare token(s), standing alone ({found[0]})"] if found else []
