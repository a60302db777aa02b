"""`scoring`: the name of a built-in way to score an answer, or the user's own function."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from edgeproof.config.settings import LocalPath, Settings, folder_of, suggestion
from edgeproof.records.task import BUILT_IN_SCORINGS, BuiltInScoring
from edgeproof.text.locations import typed_path

FUNCTION = re.compile(r"(?P<path>.+\.py)(:(?P<name>\w+))?", re.IGNORECASE)
PICKLED = ".pickle"
"""The suffix of the file that holds a function which was given to the Python API as an object."""


class Function(Settings):
    path: LocalPath
    name: str = "score"

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


def _scoring(value: Any, info: ValidationInfo) -> BuiltInScoring | Function:
    if isinstance(value, Function | dict):
        return Function.model_validate(value, context=info.context)
    text = str(value).strip()
    for name in BUILT_IN_SCORINGS:
        if text.lower() == name:
            return name
    function = FUNCTION.fullmatch(text)
    if not function:
        raise ValueError(
            f"no scoring is called {text}. {suggestion(text, list(BUILT_IN_SCORINGS))} "
            "For your own function, give FILE.py:NAME."
        )
    path: Path = folder_of(info) / typed_path(function["path"])
    return Function(path=path, name=function["name"] or "score")


ScoringChoice = Annotated[BuiltInScoring | Function, BeforeValidator(_scoring)]
