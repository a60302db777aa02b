"""Hold an artifact's files to its manifest, so that a damaged one is named and never run."""

from pathlib import Path

from edgeproof.checkpoint.files import LEGAL_FILE
from edgeproof.errors import InputError
from edgeproof.records.base import sha256
from edgeproof.records.manifest import MANIFEST, ORIGINALS, File, Manifest, read_manifest

UNREAD_SUFFIXES = ("", ".md", ".html")
"""Those of the card, the report and the Modelfile, which are their owner's to edit or delete."""


def manifest_of(file: Path, folder: Path) -> tuple[Manifest | None, Path]:
    """The manifest that lists this model file, and its folder. Each variant has its own."""
    for path in (folder / MANIFEST, *sorted(folder.glob(f"{ORIGINALS}/*/{MANIFEST}"))):
        if path.is_file():
            manifest = read_manifest(path.parent)
            if file.relative_to(folder).as_posix() in manifest.files:
                return manifest, path.parent
    return None, folder


def intact_manifest(file: Path, folder: Path) -> Manifest | None:
    """This model file's manifest, or None if it has none. Raises if a listed file differs."""
    manifest, _ = manifest_of(file, folder)
    if manifest is None:
        return None
    # Where variants share the config and the tokenizer, the folder's own manifest describes those.
    shared = read_manifest(folder).files if (folder / MANIFEST).is_file() else {}
    faults = []
    for name, listed in manifest.files.items():
        if Path(name).suffix in UNREAD_SUFFIXES or LEGAL_FILE.fullmatch(name):
            continue
        fault = _fault(folder / name, shared.get(name, listed))
        if fault:
            faults.append(f"{folder / name} {fault}.")
    if faults:
        raise InputError(
            f"{' '.join(faults)} Copy or convert the model again. To run a folder that you changed "
            "on purpose, copy it without its manifests."
        )
    return manifest


def _fault(path: Path, listed: File) -> str | None:
    if not path.is_file():
        return "is missing"
    size = path.stat().st_size
    if size != listed.size:
        return f"is damaged: it has {size:,} bytes, and its manifest lists {listed.size:,}"
    if sha256(path) != listed.sha256:
        return "is damaged: its SHA-256 is not the one in its manifest"
    return None
