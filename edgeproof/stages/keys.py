"""What each stage's output depends on: its inputs, our code, and the libraries' versions."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from edgeproof.formats import FORMATS
from edgeproof.records.base import fingerprint, sha256
from edgeproof.workspace import files_in

BASE_LIBRARIES = ("torch", "transformers", "tokenizers", "peft")


@cache
def versions(format_name: str | None = None) -> dict[str, str]:
    needs = FORMATS[format_name].needs if format_name else ()
    return {name: version(name) for name in (*BASE_LIBRARIES, *needs)}


@cache
def code(*names: str) -> str:
    """A digest of some of this package's modules and folders, data files included."""
    root, digests = Path(__file__).parents[1], []
    for name in names:
        paths = files_in(root / name).values() if (root / name).is_dir() else [root / name]
        digests += [sha256(path) for path in paths if "__pycache__" not in path.parts]
    return fingerprint(digests)
