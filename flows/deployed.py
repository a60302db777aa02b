"""The two flows that a server can start. Their names and parameters are public."""

from typing import Annotated, Any

from prefect import flow, get_run_logger
from prefect.states import Failed, State
from pydantic import BaseModel, Field

from edgeproof.config import document
from edgeproof.config.pipeline import DEFAULT_RECIPE, Pipeline, Ray
from edgeproof.config.recipe import built_in
from edgeproof.errors import EdgeproofError
from edgeproof.flows.job import Run
from edgeproof.flows.matrix import run_matrix
from edgeproof.stages.matrix import Matrix
from edgeproof.text.names import printable

RecipeName = Annotated[str, Field(json_schema_extra={"enum": list(built_in())})]


class Resources(BaseModel):
    timeout_minutes: float = Field(default=240, gt=0, description="The limit for each stage.")
    memory_gb: float | None = Field(
        default=None, gt=0, title="Memory, GB", description="For all running jobs."
    )
    parallel: int | None = Field(default=None, ge=1, description="Jobs at once.")
    ray: Ray | None = Field(default=None, title="Ray", description="Run the jobs on a Ray cluster.")


@flow(name="edgeproof-convert", persist_result=False)
def convert(
    model: str,
    recipes: list[RecipeName] = [DEFAULT_RECIPE],  # noqa: B006
    context: int | None = None,
    to: str = "",
    resources: Resources = Resources(),  # noqa: B008
) -> State[Any]:
    """Convert one model, check each artifact, and publish those that pass.

    Args:
        model: A Hub id, with an optional @revision, or a folder on the worker.
        recipes: One artifact is made for each.
        context: The longest conversation, in tokens: 2048, or the model's limit if that is lower.
        to: Where to publish: a folder, s3://bucket/prefix or hf://owner/repo. It may hold {model}
            and {recipe}. Leave it empty to only convert and check.
        resources: Where the jobs run, and their limits.
    """
    settings = {"models": model, "recipes": recipes, "context": context, "targets": to or None}
    return _run({"name": "convert", **settings, **resources.model_dump()})


@flow(name="edgeproof-pipeline", persist_result=False)
def run(pipeline: dict[str, Any]) -> State[Any]:
    """Resolve each model's current revision, and convert and publish what has changed.

    Args:
        pipeline: The keys of a pipeline file. Paths are read on the worker.
    """
    return _run(pipeline)


def _run(settings: dict[str, Any]) -> State[Any]:
    try:
        matrix = Matrix(document.validate(Pipeline, settings))
    except EdgeproofError as error:
        get_run_logger().error("%s", printable(str(error)))
        return Failed(name="Refused", message=printable(str(error)))
    return run_matrix(Run(matrix))
