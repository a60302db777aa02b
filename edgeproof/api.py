"""The Python API. Each function does what the command of the same name does."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Unpack
from uuid import uuid4

from edgeproof.checks.function import stored
from edgeproof.config import document
from edgeproof.config.options import Assignments, Models, Options, Recipes, pipeline_of
from edgeproof.config.pipeline import DEFAULT_RECIPE, Model, Overrides, Pipeline
from edgeproof.config.sweep import DEFAULT_SWEEP_RECIPE, Sweep
from edgeproof.config.target import Target
from edgeproof.errors import InputError
from edgeproof.formats.locate import encoding_beside
from edgeproof.outcome import Outcome, Result
from edgeproof.publish import release
from edgeproof.publish.listing import Listed
from edgeproof.records.base import Record
from edgeproof.records.manifest import DIRECT
from edgeproof.service.embedded import run_here
from edgeproof.stages.compare import Comparison, compare_artifacts
from edgeproof.stages.execute import with_route
from edgeproof.stages.footprint import device_mb, download_mb
from edgeproof.stages.limits import check_limits
from edgeproof.stages.machine import Machine, Progress, warn
from edgeproof.stages.matrix import Matrix
from edgeproof.stages.mending.search import left_to_run
from edgeproof.stages.plan import preflight
from edgeproof.stages.programs import waiving
from edgeproof.stages.records import JobPlan
from edgeproof.stages.releases import publish, roll_back
from edgeproof.stages.rows import check_has_task
from edgeproof.stages.sweep import points_of
from edgeproof.stages.verify import verify_artifact
from edgeproof.text.locations import Location, typed, typed_path
from edgeproof.workspace import Workspace

Scoring = str | Callable[..., object]
"""A built-in scoring's name, FILE.py:NAME, or a function."""


class Planned(Record):
    model: str
    recipe: str
    route: str | None = None
    """`direct` or `second`, if it can be told."""
    context: int | None = None
    cached: bool = False
    to_run: tuple[str, ...] = ()
    memory_gb: float | None = None
    size_mb: float | None = None
    """All that an app downloads. With `vocabulary: auto`, the most that it may be."""
    device_mb: float | None = None
    """The RAM that the file takes in an app, at its full context."""
    reason: str | None = None
    """Why the model is refused, if it is."""


def convert(
    models: Models,
    recipes: Recipes = DEFAULT_RECIPE,
    *,
    context: int | None = None,
    to: Location | Sequence[Location] = (),
    budget: str | None = None,
    max_kl: float | None = None,
    max_size: float | None = None,
    calibration: Location | None = None,
    vocabulary: int | str | None = None,
    languages: str | Sequence[str] | None = None,
    settings: Assignments | None = None,
    attempts: int | None = None,
    evaluation: Location | None = None,
    name: str | None = None,
    task: Location | None = None,
    scoring: Scoring | None = None,
    prompt_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    gates: Assignments | None = None,
    base: Location | None = None,
    chat_template_kwargs: dict[str, Any] | str | None = None,
    device: str | None = None,
    waive: str | Sequence[str] = (),
    force: bool = False,
    progress: Progress | None = None,
) -> list[Result]:
    """Convert and check each model with each recipe, and publish what passes."""
    pipeline = _pipeline(
        models,
        recipes,
        context=context,
        to=to,
        budget=budget,
        max_kl=max_kl,
        max_size=max_size,
        calibration=calibration,
        vocabulary=vocabulary,
        languages=languages,
        settings=settings,
        attempts=attempts,
        evaluation=evaluation,
        name=name,
        task=task,
        scoring=scoring,
        prompt_column=prompt_column,
        answer_column=answer_column,
        gates=gates,
        base=base,
        chat_template_kwargs=chat_template_kwargs,
        device=device,
    )
    return _run(Matrix(pipeline, progress, force, waive))


def sweep(
    models: Models,
    recipes: Recipes = DEFAULT_SWEEP_RECIPE,
    *,
    sizes: float | str | Sequence[float | str] = (),
    points: int | None = None,
    waive: str | Sequence[str] = (),
    force: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> list[Result]:
    """Convert at several sizes, with `convert`'s keywords, and publish the smallest that passes."""
    pipeline = _pipeline(models, recipes or DEFAULT_SWEEP_RECIPE, **options)
    keys = {key: getattr(pipeline, key) for key in pipeline.model_fields_set}
    swept = document.validate(Sweep, {"sizes": sizes, "points": points})
    pipeline = document.validate(Pipeline, keys | {"sweep": swept})
    return _run(Matrix(pipeline, progress, force, waive))


def run(
    pipeline: Location,
    *,
    device: str | None = None,
    waive: str | Sequence[str] = (),
    force: bool = False,
    progress: Progress | None = None,
) -> list[Result]:
    """Run a pipeline file. `device` takes the place of any that it sets."""
    read = document.read(typed_path(pipeline), Pipeline)
    device = document.validate(Overrides, {"device": device}).device
    if device:
        read = read.but(models=tuple(model.but(device=device) for model in read.models))
    return _run(Matrix(read, progress, force, waive))


def plan(
    pipeline: Models,
    recipes: Recipes | None = None,
    *,
    waive: str | Sequence[str] = (),
    **options: Unpack[Options],
) -> list[Planned]:
    """List the jobs of a pipeline file, or of models with `convert`'s keywords.

    No weights are downloaded.
    """
    given = [pipeline] if isinstance(pipeline, str | os.PathLike) else list(pipeline)
    files = [each for each in given if _is_pipeline_file(each)]
    if not files:
        read = _pipeline(given, recipes or DEFAULT_RECIPE, **options)
    elif len(given) > 1 or recipes or options:
        raise InputError(
            f"{typed(files[0])} is a pipeline file, which sets its own models and options. "
            "Give it alone, or give models in its place."
        )
    else:
        read = document.read(typed_path(files[0]), Pipeline)
    workspace = Workspace.open()
    given_jobs = [point.job for point in points_of(read, workspace)] if read.sweep else read.jobs()
    jobs = [waiving(job, waive) for job in given_jobs]
    for together in read.jobs_published_together():
        release.check_places(together)
    planned = preflight(jobs, workspace, here=not read.ray)
    warn(planned)
    return [_described(each, workspace) for each in planned]


def _is_pipeline_file(location: Location) -> bool:
    """A model is a folder or a Hub id, so any other file that exists is taken for a pipeline."""
    path = typed_path(location)
    if os.path.isdir(path):
        return False
    return os.path.exists(path) or path.suffix.lower() in (".yaml", ".yml")


def _described(plan: JobPlan | Outcome, workspace: Workspace) -> Planned:
    recipe = plan.job.recipe
    row = Planned(model=plan.job.model, recipe=recipe.name)
    if isinstance(plan, Outcome):
        return row.but(reason=plan.error)
    try:
        plan = with_route(plan, workspace)
        route = plan.route or DIRECT
        check_limits(plan, route)
    except InputError as error:
        return row.but(reason=str(error))
    to_run = left_to_run(plan, workspace)
    return row.but(
        route=plan.route,
        context=plan.context,
        cached=not to_run,
        to_run=to_run,
        memory_gb=round(plan.memory_bytes / 1e9, 1),
        size_mb=float(f"{download_mb(plan.checkpoint, recipe, route):.3g}"),
        device_mb=float(f"{device_mb(plan.checkpoint, recipe, plan.context, route):.2g}"),
    )


def verify(
    path: Location,
    reference: Location,
    *,
    budget: str | None = None,
    context: int | None = None,
    task: Location | None = None,
    scoring: Scoring | None = None,
    prompt_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    gates: Assignments | None = None,
    base: Location | None = None,
    chat_template_kwargs: dict[str, Any] | str | None = None,
    device: str | None = None,
    waive: str | Sequence[str] = (),
    force: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Check any artifact against the model that it was made from."""
    machine = Machine(Workspace.open(), progress, uuid4().hex if force else None)
    source = {
        "model": typed(reference),
        "base": base and typed(base),
        "chat_template_kwargs": chat_template_kwargs,
    }
    settings = {"gates": gates, "device": device}
    task_keys = _task_keys(task, scoring, prompt_column, answer_column)
    model = document.validate(Model, {**source, **settings, **task_keys})
    return verify_artifact(typed_path(path), model, budget, context, machine, waive).result()


def load(path: Location) -> Any:
    """Open an artifact of any format in its own runtime.

    By its kind, what is returned has `generate`, `embed`, `rank` or `classify`.
    """
    if encoding_beside(typed_path(path)):
        from edgeproof.formats.loaded_encoder import load_encoder_file

        return load_encoder_file(typed_path(path))
    from edgeproof.formats.loaded import LoadedModel

    return LoadedModel(typed_path(path))


def compare(
    first: Location,
    second: Location,
    *,
    task: Location | None = None,
    scoring: Scoring | None = None,
    prompt_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Let two artifacts answer the same rows: a task's, or some short questions."""
    given = document.validate(Overrides, _task_keys(task, scoring, prompt_column, answer_column))
    check_has_task(given)
    paths = (typed_path(first), typed_path(second))
    return compare_artifacts(paths, given.task_file, given.scoring, progress)


def publish_folder(
    folder: Location,
    to: Location,
    *,
    private: bool = True,
    max_regression: float | None = None,
    max_task_regression: float | None = None,
    task: Location | None = None,
    scoring: Scoring | None = None,
    prompt_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    waive: str | Sequence[str] = (),
    force: bool = False,
) -> str:
    """Publish a folder that passed its checks. Returns where it now is."""
    limits = {"max_regression": max_regression, "max_task_regression": max_task_regression}
    target: dict[str, object] = {"to": str(to), "private": private, **limits}
    task_keys = _task_keys(task, scoring, prompt_column, answer_column)
    return publish(folder, target, task_keys, force, waive).location


def rollback(target: Location, *, recipe: str | None = None, force: bool = False) -> str:
    """Restore the release before the current one. Returns where it is."""
    return roll_back(target, recipe, force).location


def releases(target: Location, *, recipe: str | None = None) -> list[Listed]:
    """The releases that are kept at or below a target."""
    return release.releases(document.validate(Target, str(target)), recipe)


def _task_keys(
    task: Location | None,
    scoring: Scoring | None,
    prompt_column: str | Sequence[str],
    answer_column: str | None,
) -> dict[str, object]:
    """A pipeline's keys that say what the task is, and how it is scored."""
    return {
        "task": task,
        "scoring": stored(scoring) if callable(scoring) else scoring,
        "prompt_column": prompt_column,
        "answer_column": answer_column,
    }


def _pipeline(models: Models, recipes: Recipes, **options: Unpack[Options]) -> Pipeline:
    """The pipeline of `convert`'s keywords, whose `scoring` may be a function."""
    scoring = options.get("scoring")
    if callable(scoring):
        options["scoring"] = stored(scoring)
    return pipeline_of(models, recipes, **options)


def _run(matrix: Matrix) -> list[Result]:
    warn(matrix.planned)
    outcomes = run_here(matrix)
    if all(outcome.refused for outcome in outcomes):
        raise InputError("\n".join(dict.fromkeys(outcome.error or "" for outcome in outcomes)))
    return [outcome.result() for outcome in outcomes]
