"""A pipeline is models × recipes, with the gates they face and the targets they go to."""

from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from edgeproof.config.gates import BUDGETS, Gates
from edgeproof.config.recipe import Recipe
from edgeproof.config.settings import LocalPath, OneOrMany, Settings, folder_of
from edgeproof.records.base import Record
from edgeproof.text.names import safe_name

DEFAULT_RECIPE = "xnnpack-8da8w"
DEFAULT_CONTEXT = 2048
MAX_JOBS = 500

Context = Annotated[int, Field(ge=128, le=2**20)]


class Target(Settings):
    to: str = Field(min_length=1)
    """A folder, s3://bucket/prefix or hf://owner/repo. It may hold {model} and {recipe}."""
    private: bool = True
    """Whether a Hub repo that has to be created is private."""
    max_regression: float | None = Field(default=None, ge=0)
    """Refuse a release whose KL is above the published one's by more than this fraction."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"to": str(value)} if isinstance(value, str | Path) else value

    @field_validator("to")
    @classmethod
    def _locate(cls, to: str, info: ValidationInfo) -> str:
        for _, field, spec, conversion in Formatter().parse(to):
            if field not in (None, "model", "recipe") or spec or conversion:
                raise ValueError(
                    f"only {{model}} and {{recipe}} can be filled in, not {{{field}}}."
                )
        scheme, separator, rest = to.partition("://")
        if not separator:
            return str(folder_of(info) / Path(to).expanduser())
        if scheme.lower() not in ("s3", "hf"):
            raise ValueError(f"{scheme}:// is not a target. Use a folder, s3:// or hf://.")
        return f"{scheme.lower()}://{rest}"


class Overrides(Settings):
    """What a pipeline sets for all of its models, and each model may set for itself."""

    recipes: Annotated[tuple[Recipe, ...], OneOrMany] = ()
    context: Context | None = None
    gates: Gates = Gates()
    targets: Annotated[tuple[Target, ...] | None, OneOrMany] = None
    evaluation: LocalPath | None = None
    """The user's own text. Its KL is reported beside the checks."""


class Model(Overrides):
    model: str = Field(min_length=1)
    """A Hub id, with an optional @revision, or a folder."""
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][\w.-]{0,95}$")
    """What {model} stands for in targets. By default, the last part of the id or path."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"model": str(value)} if isinstance(value, str | Path) else value

    @field_validator("model")
    @classmethod
    def _locate(cls, model: str, info: ValidationInfo) -> str:
        path = folder_of(info) / Path(model).expanduser()
        in_file = (info.context or {}).get("folder")
        return str(path) if in_file and (path.exists() or model.startswith(".")) else model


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
    recipe: Recipe
    context: int | None
    """None means the default, or the model's own limit if that is lower."""
    gates: Gates
    targets: tuple[Target, ...]
    evaluation: Path | None
    timeout_minutes: float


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

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        count = sum(len(model.recipes or self.recipes) or 1 for model in self.models)
        if count > MAX_JOBS:
            raise ValueError(f"{count} jobs are over the limit of {MAX_JOBS}. Split the pipeline.")
        return self

    def jobs(self) -> list[Job]:
        return [
            Job(
                model=model.model,
                name=model.name or safe_name(model.model),
                recipe=recipe,
                context=model.context or self.context,
                gates=model.gates.over(self.gates.over(_gates_of(recipe))),
                targets=(self.targets if model.targets is None else model.targets) or (),
                evaluation=model.evaluation or self.evaluation,
                timeout_minutes=self.timeout_minutes,
            )
            for model in self.models
            for recipe in model.recipes or self.recipes or [Recipe.model_validate(DEFAULT_RECIPE)]
        ]


def _gates_of(recipe: Recipe) -> Gates:
    return recipe.gates.over(Gates(max_kl=recipe.max_kl).over(BUDGETS[recipe.budget]))
