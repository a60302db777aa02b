"""ExecuTorch's own tokenizer, in a process to itself, since it aborts on some files."""

from pathlib import Path

from edgeproof.process.subprocesses import call

CAUSE = r"(?:Failed to setup|Could not parse) .*"


def run_native(path: Path, texts: list[str], ids: list[int]) -> tuple[list[list[int]], str]:
    """The ids of each text, and the text of the ids, decoded one by one as the runner does."""
    encoded, decoded = call("ExecuTorch's tokenizer", _run, str(path), texts, ids, cause=CAUSE)
    return encoded, decoded


def _run(path: str, texts: list[str], ids: list[int]) -> tuple[list[list[int]], str]:
    from pytorch_tokenizers import CppHFTokenizer

    native = CppHFTokenizer()
    native.load(path)

    def encode(text: str) -> list[int]:
        try:
            return list(native.encode(text, 0, 0))
        except RuntimeError:  # A character that the vocabulary lacks.
            return []

    return [encode(text) for text in texts], "".join(map(native.decode, ids))


def framed_ids(path: Path, texts: list[str], framed: bool) -> list[list[int]]:
    """From a tokenizer.json or a tokenizer.model. `framed` asks for its special tokens too."""
    ids: list[list[int]] = call(
        "ExecuTorch's tokenizer", _framed, str(path), texts, framed, cause=CAUSE
    )
    return ids


def _framed(path: str, texts: list[str], framed: bool) -> list[list[int]]:
    from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer

    native = CppHFTokenizer() if path.endswith(".json") else CppSPTokenizer()
    native.load(path)
    return [list(native.encode(text, int(framed), int(framed))) for text in texts]
