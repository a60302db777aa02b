"""The jobs of a sweep, and the folder of the one that is published."""

import math
from dataclasses import dataclass
from pathlib import Path

from edgeproof.checkpoint.source import resolve
from edgeproof.config.pipeline import Job, Pipeline
from edgeproof.config.sweep import Sweep
from edgeproof.errors import InputError
from edgeproof.outcome import Outcome
from edgeproof.publish.card import CARD, write_card
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import MANIFEST, REPORT, File, read_manifest
from edgeproof.stages.keys import code
from edgeproof.stages.limits import size_range
from edgeproof.stages.package import link_or_copy
from edgeproof.workspace import Usage, Workspace, files_in

LEAST_STEP = 1.02
"""Sizes that are closer than this would give much the same file."""
LONGEST_NAME = 64


@dataclass(frozen=True)
class Point:
    job: Job
    """It has a name of its own, and no targets."""
    origin: Job
    """The pipeline's job, under whose name and to whose targets the file is published."""


def points_of(pipeline: Pipeline, workspace: Workspace) -> list[Point]:
    """Each job of a sweep's pipeline at each of its sizes, smallest first."""
    sweep = pipeline.sweep
    assert sweep
    # The next size up is the remedy for a size that fails, unless the user asks for attempts.
    unmended = pipeline.but(attempts=pipeline.attempts or 0).jobs()
    points = []
    for origin, once in zip(pipeline.jobs(), unmended, strict=True):
        sizes = _sizes(origin, sweep, workspace) if origin.recipe.quantized else []
        jobs = [_at(once, size) for size in sizes]
        if not (sizes and sweep.sizes):
            jobs.append(origin)
        points += [Point(job.but(targets=()), origin) for job in jobs]
    return points


def _at(job: Job, size: float) -> Job:
    suffix = f"-{size:g}mb"
    name = job.recipe.name[: LONGEST_NAME - len(suffix)] + suffix
    return job.but(recipe=job.recipe.but(name=name, max_size=size))


def _sizes(job: Job, sweep: Sweep, workspace: Workspace) -> list[float]:
    recipe = job.recipe
    if sweep.sizes:
        if recipe.max_size and sweep.sizes[-1] > recipe.max_size:
            raise InputError(
                f"sizes: {sweep.sizes[-1]:g} MB is over the max_size of {recipe.name}, "
                f"{recipe.max_size:g}. Leave out one of the two."
            )
        return list(sweep.sizes)
    try:
        least, most = size_range(resolve(job.model, workspace, job.base), recipe)
    except InputError:  # The recipe's own job reports it.
        return []
    return spaced(least, most, sweep.points - 1)


def spaced(least: float, most: float, count: int) -> list[float]:
    """Up to `count` round sizes from `least` to under `most`, in equal ratios."""
    step = max((most / least) ** (1 / max(count, 1)), LEAST_STEP)
    sizes = {_rounded_up(least * step**index) for index in range(count)}
    return sorted(size for size in sizes if size * LEAST_STEP <= most)


def _rounded_up(size: float) -> float:
    """To whole MB from 50, and below that to within 2%."""
    digits = max(0, math.ceil(math.log10(50 / size)))
    return float(math.ceil(size * 10**digits) / 10**digits)


def under_name(outcome: Outcome, name: str, workspace: Workspace) -> Outcome:
    """The outcome with a folder of the same model, whose manifest and card name this recipe.

    A place is found by that name. So each sweep's choice replaces the last, whatever its size.
    """
    source = outcome.folder
    assert source
    assert outcome.manifest
    if outcome.manifest.recipe["name"] == name:
        return outcome
    manifest = outcome.manifest.but(recipe=outcome.manifest.recipe | {"name": name})

    def build(folder: Path) -> Usage:
        for file, path in files_in(source).items():
            link_or_copy(path, folder / file)
        write_card(folder, manifest)
        card = folder / CARD
        written = File(sha256=workspace.digest(card), size=card.stat().st_size)
        manifest.but(files=manifest.files | {CARD: written}).write(folder / MANIFEST)
        return Usage()

    key = fingerprint(name, workspace.digests(source), code(__name__))
    folder = workspace.make("package", key, build).folder
    return outcome.but(folder=folder, manifest=read_manifest(folder), report=folder / REPORT)
