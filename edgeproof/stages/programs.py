"""Refuse a job whose file could not be checked in the programs that it is for."""

import os
from collections.abc import Sequence

from edgeproof.config import document
from edgeproof.config.gates import Gates
from edgeproof.config.pipeline import Job
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.formats.programs import Program

Waivers = str | Sequence[str]
"""Names of programs, as a list or as text such as "node, browser"."""


def waivers(given: Waivers) -> tuple[str, ...]:
    """The names, once validated."""
    return document.validate(Gates, {"waive": given}).waive or ()


def waiving(job: Job, given: Waivers = ()) -> Job:
    """The job, waiving these too and any that is turned off, as by EDGEPROOF_BROWSER=none."""
    names = (program.name for program in FORMATS[job.recipe.format].programs)
    turned_off = [name for name in names if os.environ.get(f"EDGEPROOF_{name.upper()}") == "none"]
    waived = {*(job.gates.waive or ()), *waivers(given), *turned_off}
    return job.but(gates=job.gates.but(waive=tuple(sorted(waived))))


def needed(job: Job) -> list[Program]:
    return FORMATS[job.recipe.format].needed(job.gates.require or (), job.gates.waive or ())


def lacking(job: Job) -> list[Program]:
    """The programs that the job needs, and that do not start on this machine."""
    missing = FORMATS[job.recipe.format].missing_runtimes()
    return [program for program in needed(job) if program.name in missing]


def check_programs(job: Job, machine: str = "this machine") -> None:
    programs = lacking(job)
    if not programs:
        return
    titles = " and in ".join(program.title for program in programs)
    commands = " && ".join(program.install for program in programs)
    fault = (
        f"{job.recipe.name} must be checked in {titles}, which {machine} lacks or cannot start. "
        f"Install with `{commands}`"
    )
    if any(program.name in (job.gates.require or ()) for program in programs):
        raise InputError(f"gates.require: {fault}, or drop the requirement.")
    names = ",".join(program.name for program in programs)
    raise InputError(
        f"{fault}. To go on unchecked there, give `--waive {names}`, or `waive: [{names}]` under "
        "a pipeline's gates."
    )
