"""The programs outside Python that a format's files are checked in."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from edgeproof.config.programs import PROGRAMS
from edgeproof.records.manifest import Check


@dataclass(frozen=True)
class Program:
    name: str
    """One of `PROGRAMS`, and in any letter case the first word of each check that runs in it."""
    title: str
    install: str
    """The command that installs it on this kind of machine."""
    optional: bool = False
    """A job goes without it, unless `gates.require` names it."""
    driver: str | None = None
    """The program that starts it, and so whose waiver covers it."""


def program_of(check: Check) -> str | None:
    """The program that a check runs in: "node" for "node: stops", "ollama" for "Ollama answers"."""
    word = re.split(r"\W", check.name.lower())[0]
    return word if word in PROGRAMS else None


def unexcused(checks: Iterable[Check], needed: Iterable[Program]) -> Iterator[Check]:
    """The checks that were not run and had to be. One that names no program has no excuse."""
    names = {None, *(program.name for program in needed)}
    return (check for check in checks if check.status == "not run" and program_of(check) in names)
