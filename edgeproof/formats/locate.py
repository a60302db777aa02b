"""Find the model in an artifact that is given as a file or as a folder."""

from pathlib import Path

from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.formats.traits import Traits
from edgeproof.records.encoding import ENCODING, Encoding
from edgeproof.records.manifest import MANIFEST, read_manifest


def locate(path: Path) -> tuple[Traits, Path]:
    """The format, and the model file."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    path = path.absolute()
    for traits in FORMATS.values():
        is_file = path.is_file() and path.suffix.lower() == Path(traits.pattern).suffix
        files = [path] if is_file else traits.model_files(path)
        if files and traits.claims(files[0]):
            break
    else:
        _check_not_lost(path)
        raise InputError(
            f"{path} is not a .pte, .litertlm, .pt2, .onnx, .gguf or AWQ model, nor a folder with "
            "one."
        )
    if len(files) > 1 and (path / MANIFEST).is_file():  # It is that of the default variant.
        listed = read_manifest(path).files
        files = [file for file in files if file.relative_to(path).as_posix() in listed] or files
    if len(files) > 1 and not set(files) <= set(traits.weight_files(files[0])):
        names = ", ".join(str(file.relative_to(path)) for file in files)
        raise InputError(f"{path} holds several models ({names}). Give the path of one.")
    return traits, files[0]


def _check_not_lost(folder: Path) -> None:
    """A folder with a manifest and no model is refused by the names of the files that it lacks."""
    if not (folder / MANIFEST).is_file():
        return
    missing = [name for name in read_manifest(folder).files if not (folder / name).is_file()]
    if missing:
        raise InputError(f"{folder} lacks {', '.join(missing)}. Copy or convert the model again.")


def encoding_beside(path: Path) -> Encoding | None:
    """That of an artifact, or None if it writes text."""
    traits, file = locate(path)
    stated = traits.folder_of(file) / ENCODING
    try:
        return Encoding.read(stated) if stated.is_file() else None
    except ValueError:
        raise InputError(f"{stated} is damaged. Copy or convert the model again.") from None
