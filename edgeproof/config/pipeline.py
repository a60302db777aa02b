"""A pipeline is models × recipes, with the gates they face and the targets they go to."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from croniter import croniter
from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from edgeproof.config.gates import Gates
from edgeproof.config.recipe import Recipe
from edgeproof.config.rows import ColumnName, Columns, RowFile
from edgeproof.config.scoring import Function, ScoringChoice
from edgeproof.config.settings import AnyCase, LocalPath, OneOrMany, Settings, folder_of
from edgeproof.config.sweep import DEFAULT_SWEEP_RECIPE, SweepKey
from edgeproof.config.target import Target
from edgeproof.config.template import TemplateKwargs, Value
from edgeproof.records.base import Record
from edgeproof.records.task import BuiltInScoring
from edgeproof.text.locations import typed, typed_path
from edgeproof.text.names import named_origin, origin_of, safe_name

DEFAULT_RECIPE = "xnnpack-8da8w"
DEFAULT_CONTEXT = 2048
LEAST_CONTEXT = 128
MAX_JOBS = 500
DEFAULT_ATTEMPTS = 3

Context = Annotated[int, Field(ge=LEAST_CONTEXT, le=2**20)]


class Overrides(Settings):
    """What a pipeline sets for all of its models, and each model may set for itself."""

    recipes: Annotated[tuple[SerializeAsAny[Recipe], ...], OneOrMany] = ()
    context: Context | None = None
    gates: Gates = Gates()
    attempts: int | None = Field(default=None, ge=0, le=10)
    """How many more files a job may make to mend a failed gate."""
    targets: Annotated[tuple[Target, ...] | None, OneOrMany] = None
    device: Annotated[str | None, AnyCase] = Field(
        default=None, pattern=r"^(auto|cpu|mps|cuda(:[0-9]{1,3})?)$"
    )
    """Where to calibrate, quantise and run the original. By default, on a GPU if there is one."""
    chat_template_kwargs: TemplateKwargs | None = None
    """What the chat template was given in training, such as `enable_thinking: false`."""
    evaluation: LocalPath | None = None
    """The user's own text. Its KL is reported beside the checks."""
    task: LocalPath | None = None
    """The user's own rows, which the original and the artifact both answer."""
    scoring: ScoringChoice | None = None
    """By default, whole answers are compared."""
    prompt_column: Annotated[tuple[ColumnName, ...], OneOrMany] = ()
    """The columns whose texts make a row's prompt, where they have no usual name."""
    answer_column: ColumnName | None = None
    publish_rows: bool | None = None
    """Publish the report too, with the task's rows that it shows."""
    license: Annotated[str | None, AnyCase] = Field(
        default=None, pattern=r"^[a-z0-9]+([.-]+[a-z0-9]+)*\+*$"
    )
    """The Hub's id of the licence that the model is published under, in place of its card's."""

    @property
    def task_file(self) -> RowFile | None:
        columns = Columns(self.prompt_column, self.answer_column)
        return RowFile(self.task, columns) if self.task else None


class Model(Overrides):
    model: str = Field(min_length=1)
    """A Hub id, with an optional @revision, or a folder."""
    base: str | None = None
    """A Hub id or a folder that takes the place of the base that an adapter names."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][\w.-]{0,95}$")
    """What {model} stands for in targets. By default, the last part of the id or path."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"model": str(value)} if isinstance(value, str | Path) else value

    @field_validator("model", "base")
    @classmethod
    def _locate(cls, model: str | None, info: ValidationInfo) -> str | None:
        if model is None:
            return None
        path = folder_of(info) / typed_path(model)
        model = typed(model)
        in_file = (info.context or {}).get("folder")
        return str(path) if in_file and (os.path.exists(path) or model.startswith(".")) else model


class Ray(Settings):
    address: str
    """A Ray cluster's address, or `auto`."""
    exchange: str = Field(pattern=r"^s3://")
    """Where local models and finished artifacts cross between machines."""
    cpus: int = Field(2, ge=1)


class Job(Record):
    """One model and one recipe, with every override applied."""

    model: str
    name: str
    """The model's name, safe in a path, a repo id and MLflow."""
    recipe: SerializeAsAny[Recipe]
    context: int | None
    """None means the default, or the model's own limit if that is lower."""
    gates: Gates
    targets: tuple[Target, ...]
    evaluation: Path | None
    timeout_minutes: float
    attempts: int = DEFAULT_ATTEMPTS
    task: Path | None = None
    scoring: BuiltInScoring | Function | None = None
    columns: Columns = Columns()
    publish_rows: bool = False
    base: str | None = None
    license: str | None = None
    device: str = "auto"
    chat_template_kwargs: dict[str, Value] = {}  # noqa: RUF012
    origin: str | None = None
    """What stays the same from one version of a model to the next."""

    @property
    def row_files(self) -> dict[str, RowFile]:
        """Those that it has of `task`, `evaluation` and `calibration`.

        The first must have the columns that were named. The others are read by them if they do.
        """
        paths = {
            "task": self.task,
            "evaluation": self.evaluation,
            "calibration": self.recipe.calibration,
        }
        files: dict[str, RowFile] = {}
        for role, path in paths.items():
            if path:
                files[role] = RowFile(path, self.columns, may_lack_columns=bool(files))
        return files

    @property
    def task_file(self) -> RowFile | None:
        return self.row_files.get("task")

    @property
    def evaluation_file(self) -> RowFile | None:
        return self.row_files.get("evaluation")

    @property
    def calibration_file(self) -> RowFile | None:
        return self.row_files.get("calibration")


class Pipeline(Overrides):
    name: str = Field("edgeproof", pattern=r"^[A-Za-z0-9][\w.-]{0,63}$")
    models: Annotated[tuple[Model, ...], OneOrMany] = Field(min_length=1)
    schedule: str | None = None
    """A cron expression, for `edgeproof up` and `edgeproof deploy`."""
    timeout_minutes: float = Field(240, gt=0)
    """The limit for each stage."""
    memory_gb: float | None = Field(default=None, gt=0)
    """What all running jobs may use together. By default, what the machine has."""
    parallel: int | None = Field(default=None, ge=1)
    """Jobs at once. By default, one for every four cores."""
    ray: Ray | None = None
    sweep: SweepKey = None
    """Try each recipe at several sizes, and publish only the smallest file that passes."""

    @field_validator("schedule")
    @classmethod
    def _cron(cls, schedule: str | None) -> str | None:
        fields = (schedule or "").split()
        # Prefect takes croniter's expressions, but for its random and hashed fields.
        random = any(re.match(r"[rh](?![a-z])", field, re.IGNORECASE) for field in fields)
        if fields and (random or not croniter.is_valid(schedule)):
            raise ValueError(
                f"{schedule!r} is not a cron expression. "
                'Use five fields, such as "0 3 * * *" for 03:00 UTC every day.'
            )
        return " ".join(fields) or None

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        count = sum(len(model.recipes or self.recipes) or 1 for model in self.models)
        if self.sweep:
            count *= len(self.sweep.sizes) or self.sweep.points
        if count > MAX_JOBS:
            raise ValueError(f"{count} jobs are over the limit of {MAX_JOBS}. Split the pipeline.")
        return self

    @model_validator(mode="after")
    def _one_task_to_a_sweep(self) -> Self:
        if self.sweep and len({model.task or self.task for model in self.models}) > 1:
            raise ValueError(
                "sweep: it chooses one file among all of its models, and these have different "
                "tasks. Give each task a pipeline of its own."
            )
        return self

    def jobs_published_together(self) -> list[list[Job]]:
        """All in one list or, since a sweep publishes only one, each alone."""
        return [[job] for job in self.jobs()] if self.sweep else [self.jobs()]

    def jobs(self) -> list[Job]:
        """For a sweep, they are those that its points are made from."""
        default = DEFAULT_SWEEP_RECIPE if self.sweep else DEFAULT_RECIPE
        return [
            Job(
                model=model.model,
                name=model.name or safe_name(model.model),
                recipe=recipe,
                context=model.context or self.context,
                gates=model.gates.over(self.gates.over(gates_of(recipe))),
                targets=(self.targets if model.targets is None else model.targets) or (),
                evaluation=model.evaluation or self.evaluation,
                timeout_minutes=self.timeout_minutes,
                attempts=_first_set(model.attempts, self.attempts, DEFAULT_ATTEMPTS),
                task=model.task or self.task,
                scoring=model.scoring or self.scoring,
                columns=Columns(
                    prompt=model.prompt_column or self.prompt_column,
                    answer=model.answer_column or self.answer_column,
                ),
                publish_rows=bool(
                    self.publish_rows if model.publish_rows is None else model.publish_rows
                ),
                base=model.base,
                license=model.license or self.license,
                device=model.device or self.device or "auto",
                chat_template_kwargs=(
                    self.chat_template_kwargs
                    if model.chat_template_kwargs is None
                    else model.chat_template_kwargs
                )
                or {},
                origin=named_origin(model.name) if model.name else origin_of(model.model),
            )
            for model in self.models
            for recipe in model.recipes or self.recipes or [Recipe.model_validate(default)]
        ]


def _first_set(*counts: int | None) -> int:
    return next(count for count in counts if count is not None)


def gates_of(recipe: Recipe) -> Gates:
    """Every limit that the recipe sets, by itself or through its budget."""
    return recipe.gates.over(Gates(max_kl=recipe.max_kl).over(recipe.default_gates))
