"""A model is not scored on the prompts that it was calibrated on, whatever their rows' shapes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from edgeproof.config.rows import RowFile
from edgeproof.data.files import is_prose
from edgeproof.data.messages import Message, text_of
from edgeproof.data.rows import Row, read_rows
from edgeproof.data.shapes import TELLING

Turns = tuple[str, ...]
"""The text of each message of a prompt, but for the system's."""


class Calibrated:
    """The prompts of a calibration file. `row in calibrated` says whether a row has one."""

    def __init__(self, file: RowFile | None) -> None:
        self.systems: dict[Turns, set[str]] = defaultdict(set)
        """The system prompts that each came with, of which "" stands for none."""
        for row in read_rows(file) if file else ():
            for prompt in _prompts_in(row):
                self.systems[_turns(prompt)].add(_system(prompt))

    def __contains__(self, row: Row) -> bool:
        """Whether calibration has the row's prompt.

        Another system prompt makes it another question. Leaving that out does not.
        """
        systems = self.systems.get(_turns(row.prompt))
        if not systems:
            return False
        system = _system(row.prompt)
        return not system or system in systems or "" in systems


def held_out(file: RowFile, calibration: RowFile | None) -> Iterator[Row]:
    """The rows of an evaluation file that are not in the calibration file."""
    shared = shared_rows(file, calibration) if calibration else set()
    return (row for row in read_rows(file) if row.index not in shared)


def shared_rows(file: RowFile, calibration: RowFile) -> set[int]:
    """The indices of an evaluation file's rows that are in the calibration file.

    A short line of prose, such as a closing brace, counts only if all the other lines do.
    """
    calibrated = Calibrated(calibration)
    prose = is_prose(file.path)
    shared = set()
    by_chance = set()
    has_own_rows = False
    for row in read_rows(file):
        if row not in calibrated:
            has_own_rows = True
        elif prose and len((row.text or "").strip()) < TELLING:
            by_chance.add(row.index)
        else:
            shared.add(row.index)
    return shared if has_own_rows else shared | by_chance


def left_out(shared: int, total: int, file: RowFile, calibration: RowFile) -> str:
    """The warning that rows are in calibration too. It is published, so it names no path."""
    if shared == total:
        return (
            f"Every row of {file.path.name} is in the calibration file, {calibration.path.name}, "
            "so it gives no score. Use rows that are not."
        )
    return (
        f"{shared:,} of the {total:,} rows of {file.path.name} are in the calibration file, "
        f"{calibration.path.name}, and are left out of the score."
    )


def _prompts_in(row: Row) -> Iterator[Sequence[Message]]:
    """Its prompt, what led to each earlier answer, and any text that is used in their place."""
    yield row.prompt
    for index, message in enumerate(row.prompt):
        if message["role"] == "assistant":
            yield row.prompt[:index]
    if row.text and row.messages:
        yield [{"role": "user", "content": row.text}]


def _turns(prompt: Sequence[Message]) -> Turns:
    return tuple(_spelling(each) for each in prompt if each["role"] != "system")


def _system(prompt: Sequence[Message]) -> str:
    return " ".join(_spelling(each) for each in prompt if each["role"] == "system")


def _spelling(message: Message) -> str:
    """A message's text and calls, without what may vary: white space and the calls' ids."""
    words = text_of(message).split()
    for call in message.get("tool_calls", ()):
        words.append(json.dumps(call["function"], sort_keys=True, default=str))
    return " ".join(words)
