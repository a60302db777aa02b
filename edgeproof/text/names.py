"""Names for models that are safe to publish and to print."""

import os
import re
import unicodedata
from pathlib import Path


def folder_name(folder: Path) -> str:
    """The name of a model's folder; a snapshot in the Hub's cache is named for its repo."""
    folder = Path(os.path.abspath(folder))
    if folder.parent.name == "snapshots":
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name


def safe_name(model: str) -> str:
    """The last part of a Hub id or a path, fit for a path, a repo id and MLflow."""
    path = Path(model).expanduser()
    name = folder_name(path if path.is_dir() else Path(model.partition("@")[0]))
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.]+|\.{2,}", "-", letters).replace("--", "-")[:64].strip("-._") or "model"


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows and never obeys it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
