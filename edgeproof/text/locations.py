"""Paths, Hub ids and URLs as users type them."""

import os
import re
from pathlib import Path

from edgeproof.errors import InputError


class LocationError(InputError, ValueError):
    """As a ValueError, it gets the key and the line when a file is being read."""


Location = str | os.PathLike[str]


def typed(location: str | os.PathLike[str]) -> str:
    """Without the white space around it, which a form or a paste adds."""
    text = os.fspath(location).strip()
    if not text:
        raise LocationError("an empty location was given. Fill it in, or leave it out.")
    if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise LocationError(f"{text!r} has a control character or a line break. Remove it.")
    return text


def typed_path(location: str | os.PathLike[str]) -> Path:
    path = os.path.expanduser(typed(location))
    if path.startswith("~"):
        raise LocationError(
            f"{path} starts in the home of a user who is not on this machine. "
            "Write ~/ for your own, or ./~ for a name that starts with ~."
        )
    return Path(path)
