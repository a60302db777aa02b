"""The programs outside Python that files are checked in, as `require` and `waive` name them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from edgeproof.config.settings import suggestion

PROGRAMS = ("node", "browser", "ollama", "gpu")


def _names(value: Any) -> list[str]:
    """Sorted, from a list or from text such as "node, browser"."""
    given = value if isinstance(value, list | tuple) else [value]
    names = {word for each in given for word in re.findall(r"[^\s,]+", str(each).lower())}
    unknown = names.difference(PROGRAMS)
    if unknown:
        name = min(unknown)
        raise ValueError(f"no check runs in {name}. {suggestion(name, list(PROGRAMS))}")
    return sorted(names)


ProgramNames = Annotated[tuple[str, ...], BeforeValidator(_names)]
