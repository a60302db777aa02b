"""The Python API. Each function does what the command of the same name does."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from edgeproof.config import document
from edgeproof.config.pipeline import DEFAULT_RECIPE, Pipeline, Target
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.publish import release
from edgeproof.records.base import Record
from edgeproof.records.outcome import Outcome, Result
from edgeproof.service.embedded import run_here
from edgeproof.stages.machine import Machine, Progress, stages_to_run
from edgeproof.stages.matrix import Matrix
from edgeproof.stages.plan import JobPlan, preflight
from edgeproof.stages.verify import verify_artifact
from edgeproof.workspace import Workspace

Location = str | PathLike[str]


class Planned(Record):
    model: str
    recipe: str
    context: int | None = None
    cached: bool = False
    to_run: tuple[str, ...] = ()
    memory_gb: float | None = None
    reason: str | None = None
    """Why the model is refused, if it is."""


def convert(
    models: Location | Sequence[Location],
    recipes: Location | dict[str, Any] | Sequence[Location | dict[str, Any]] = DEFAULT_RECIPE,
    *,
    context: int | None = None,
    to: Location | Sequence[Location] = (),
    max_kl: float | None = None,
    max_size: float | None = None,
    calibration: Location | None = None,
    evaluation: Location | None = None,
    progress: Progress | None = None,
) -> list[Result]:
    """Convert and check each model with each recipe, and publish what passes."""
    settings = {"models": models, "recipes": recipes, "context": context, "targets": to}
    pipeline = document.validate(Pipeline, settings | {"evaluation": evaluation})
    given = {"max_kl": max_kl, "max_size": max_size, "calibration": calibration}
    changes = {key: value for key, value in given.items() if value is not None}
    if changes:
        # They apply to the 4-bit recipes of a mixed list; with none, the recipe says why not.
        mixed = any(recipe.bits == 4 for recipe in pipeline.recipes)
        changed = [
            recipe
            if mixed and recipe.bits != 4
            else document.validate(Recipe, recipe.model_dump() | changes)
            for recipe in pipeline.recipes
        ]
        pipeline = pipeline.but(recipes=tuple(changed))
    return _run(pipeline, progress)


def run(pipeline: Location, *, progress: Progress | None = None) -> list[Result]:
    """Run a pipeline file."""
    return _run(document.read(Path(pipeline).expanduser(), Pipeline), progress)


def plan(pipeline: Location) -> list[Planned]:
    """Validate a pipeline file and list its jobs, without downloading weights."""
    workspace, jobs = Workspace.open(), document.read(Path(pipeline).expanduser(), Pipeline).jobs()
    release.check_places(jobs)

    def describe(each: JobPlan | Outcome) -> Planned:
        row = Planned(model=each.job.model, recipe=each.job.recipe.name)
        if isinstance(each, Outcome):
            return row.but(reason=each.error)
        to_run, memory = stages_to_run(each, workspace), round(each.memory_bytes / 1e9, 1)
        return row.but(context=each.context, cached=not to_run, to_run=to_run, memory_gb=memory)

    return [describe(each) for each in preflight(jobs, workspace)]


def verify(
    path: Location,
    reference: Location,
    *,
    budget: str | None = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Check any artifact against the model that it was made from."""
    machine = Machine(Workspace.open(), progress)
    return verify_artifact(
        Path(path).expanduser(), str(reference), budget, context, machine
    ).result()


def publish_folder(
    folder: Location, to: Location, *, private: bool = True, max_regression: float | None = None
) -> str:
    """Publish a folder that passed its checks. Returns where it now is."""
    target = document.validate(
        Target, {"to": str(to), "private": private, "max_regression": max_regression}
    )
    return release.publish(Path(folder).expanduser(), target).location


def rollback(target: Location, *, recipe: str | None = None) -> str:
    """Restore the release before the current one. Returns where it is."""
    return release.rollback(document.validate(Target, str(target)), recipe).location


def _run(pipeline: Pipeline, progress: Progress | None) -> list[Result]:
    outcomes = run_here(Matrix(pipeline, progress))
    if all(outcome.refused for outcome in outcomes):
        raise InputError("\n".join(dict.fromkeys(outcome.error or "" for outcome in outcomes)))
    return [outcome.result() for outcome in outcomes]
