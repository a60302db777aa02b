"""Names for models that are safe to publish and to print."""

import hashlib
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
    path = Path(os.path.expanduser(model))
    name = folder_name(path if os.path.isdir(path) else Path(model.partition("@")[0]))
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.]+|\.{2,}", "-", letters).replace("--", "-")[:64].strip("-._") or "model"


def origin_of(model: str) -> str:
    """A Hub repo at any revision, or a folder whatever it holds. It is published, so no path."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if not os.path.isdir(path):
        return f"hub:{model.partition('@')[0].lower()}"
    if path.parent.name == "snapshots" and (repo := path.parents[1].name).startswith("models--"):
        return f"hub:{repo.removeprefix('models--').replace('--', '/').lower()}"
    return f"folder:{hashlib.sha256(os.fsencode(path)).hexdigest()[:24]}"


def named_origin(name: str) -> str:
    return f"name:{name.lower()}"


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that a terminal shows and never obeys it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
