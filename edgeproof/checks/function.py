"""Score answers with the user's own function, in a child process.

There it may import torch, crash or hang, and take no run down with it.
"""

import inspect
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edgeproof.config.scoring import PICKLED, Function
from edgeproof.errors import InputError, describe
from edgeproof.process.children import Children
from edgeproof.records.base import Record, fingerprint
from edgeproof.records.task import Said
from edgeproof.workspace import Usage, Workspace

SCORERS = Children(f"{__name__}:perform")
MINUTES = 240
PARAMETERS = ("answer", "expected", "prompt", "calls", "expected_calls")
SCORED = "scored.json"


class Case(Record):
    line: int
    prompt: str
    expected: Said | None
    answer: Said


class Request(Record):
    function: Function
    cases: tuple[Case, ...]
    search_path: tuple[str, ...]
    """The caller's `sys.path`, where the function's imports are."""


class Scored(Record):
    needs_expected: bool
    """Whether the function takes the right answer. If not, it can score rows that have none."""
    scores: tuple[float, ...]


def call_function(function: Function, cases: Sequence[Case] = ()) -> Scored:
    """The score of each case. With no cases, this checks that the function can be called."""
    request = Request(function=function, cases=tuple(cases), search_path=tuple(sys.path))
    with TemporaryDirectory() as name:
        folder = Path(name)
        log = Workspace.open().folder("logs") / f"scoring-{folder.name}.log"
        SCORERS.call(f"The scoring function {function.name}", request, folder, log, MINUTES)
        log.unlink()
        return Scored.read(folder / SCORED)


def stored(function: Callable[..., object]) -> Function:
    """A function object as a file in the workspace, with the code that it uses from its module."""
    import cloudpickle

    module = inspect.getmodule(function)
    try:
        if module:
            cloudpickle.register_pickle_by_value(module)
        data = cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise InputError(
            f"scoring: the function cannot be sent to another process ({error}). "
            "Put it in a file, and give FILE.py:NAME."
        ) from None
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)

    def write(folder: Path) -> Usage:
        (folder / f"function{PICKLED}").write_bytes(data)
        return Usage()

    folder = Workspace.open().make("function", fingerprint(data.hex()), write).folder
    return Function(path=folder / f"function{PICKLED}", name=getattr(function, "__name__", "score"))


def perform(argument: str, folder: Path) -> None:
    """In the child."""
    request = Request.model_validate_json(argument)
    sys.path[:] = [str(request.function.path.parent), *request.search_path]
    function = _load(request.function)
    names = _parameters(function, request.function.name)
    scores = [_score(function, names, case, request.function.name) for case in request.cases]
    needs_expected = "expected" in names or "expected_calls" in names
    Scored(needs_expected=needs_expected, scores=tuple(scores)).write(folder / SCORED)


def _load(function: Function) -> Callable[..., object]:
    try:
        if function.path.suffix == PICKLED:
            found = pickle.loads(function.path.read_bytes())
        else:
            found = runpy.run_path(str(function.path)).get(function.name)
    except (Exception, SystemExit) as error:
        raise InputError(f"scoring: {function.path} cannot be loaded: {describe(error)}") from None
    if not callable(found):
        raise InputError(
            f"scoring: {function.path} has no function called {function.name}. Give FILE.py:NAME."
        )
    loaded: Callable[..., object] = found
    return loaded


def _parameters(function: Callable[..., object], name: str) -> list[str]:
    """Those of `PARAMETERS` that the function takes."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.name in PARAMETERS]
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    if set(required) - set(names) or not {"answer", "calls"} & set(names):
        raise InputError(
            f"scoring: {name} takes ({', '.join(required)}). Give it answer or calls, and any "
            "of expected, expected_calls and prompt, under those names."
        )
    return names


def _score(function: Callable[..., object], names: list[str], case: Case, name: str) -> float:
    expected = case.expected or Said(text="", content="")
    values = {
        "answer": case.answer.content,
        "expected": expected.content,
        "prompt": case.prompt,
        "calls": [call.model_dump() for call in case.answer.calls],
        "expected_calls": [call.model_dump() for call in expected.calls],
    }
    try:
        returned: Any = function(**{key: values[key] for key in names})
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"scoring: {name} raised {describe(error)} ({Path(frame.filename).name}, line "
            f"{frame.lineno}) for the row at line {case.line}. Return 0 for an answer that it "
            "cannot read."
        ) from None
    is_number = hasattr(returned, "__float__") and not isinstance(returned, str)
    if not is_number or not 0 <= float(returned) <= 1:
        raise InputError(
            f"scoring: {name} returned {returned!r:.80} for the row at line {case.line}. "
            "Return True, False or a number from 0 to 1."
        )
    return float(returned)
