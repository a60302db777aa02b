"""The two flows that a server can start. Their names and parameters are public."""

import re
from typing import Annotated, Any, Literal

from prefect import flow
from prefect.states import State
from pydantic import BaseModel, Field

from edgeproof.config import document
from edgeproof.config.options import with_keys
from edgeproof.config.pipeline import DEFAULT_RECIPE, Pipeline, Ray
from edgeproof.config.recipe import built_in
from edgeproof.config.served import check_code_is_allowed, held_to
from edgeproof.errors import EdgeproofError
from edgeproof.flows.job import Run
from edgeproof.flows.matrix import run_matrix
from edgeproof.stages.matrix import Matrix
from edgeproof.tasks.show import failed
from edgeproof.text.names import printable
from edgeproof.text.redact import redact

RecipeName = Annotated[str, Field(json_schema_extra={"enum": list(built_in())})]
USES = " ".join(f"• {name} – {keys['description']}." for name, keys in built_in().items())
Recipes = Annotated[list[RecipeName], Field(description=f"Each makes one artifact. {USES}")]
FIELDS = {
    "models.model": "model",
    "models.base": "base",
    "targets.to": "to",
    "sweep.sizes": "sizes",
}
"""The form's names for the keys of its pipeline."""


class Resources(BaseModel):
    timeout_minutes: float = Field(default=240, gt=0, description="The limit for each stage.")
    memory_gb: float | None = Field(
        default=None, gt=0, title="Memory, GB", description="For all running jobs."
    )
    parallel: int | None = Field(default=None, ge=1, description="Jobs at once.")
    device: str | None = Field(
        default=None, description="For the original and quantising: auto, cpu, mps, cuda or cuda:N."
    )
    ray: Ray | None = Field(default=None, title="Ray", description="Run the jobs on a Ray cluster.")


@flow(name="edgeproof-convert", persist_result=False)
def convert(
    model: str,
    recipes: Recipes = [DEFAULT_RECIPE],  # noqa: B006
    context: int | None = None,
    to: str = "",
    resources: Resources = Resources(),  # noqa: B008
    base: str = "",
    force: bool = False,
    task: str = "",
    vocabulary: int | Literal["auto"] | None = None,
    languages: str = "",
    chat_template_kwargs: str = "",
    waive: str = "",
    gates: str = "",
    scoring: str = "",
    prompt_column: str = "",
    answer_column: str = "",
    pipeline: dict[str, Any] = {},  # noqa: B006
    max_size: float | None = None,
    calibration: str = "",
    budget: str = "",
    attempts: int | None = None,
    sweep: bool = False,
    sizes: str = "",
) -> State[Any]:
    """Convert one model, check each artifact, and publish those that pass.

    Args:
        model: A Hub id, with an optional @revision, or a folder on the worker.
        context: The longest conversation, in tokens: 2048, or the model's limit if that is lower.
        to: Where to publish: a folder, s3://bucket/prefix or hf://owner/repo. It may hold {model}
            and {recipe}. Leave it empty to only convert and check.
        resources: Where the jobs run, and their limits.
        base: For an adapter, the full-precision model to merge it into, if not the one it names.
        force: Make every stage again, though it is cached, and publish what was rolled back.
        task: A file of your own rows, on the worker. Each artifact must answer them about as well
            as the original does. By default, the pipeline's.
        vocabulary: Keep only this many tokens, for a smaller and faster file, or auto for as
            many as pay for their bytes. Their ids change.
        languages: Whose tokens to keep, such as "en, fr". By default, English.
        chat_template_kwargs: What the chat template was given in training, as JSON, such as
            {"enable_thinking": false}.
        waive: Programs that the worker may lack, such as "node, browser". The file is then
            published without having run in them.
        gates: Limits to set over the pipeline's, such as "min_task_score=0.9, max_kl=0.1".
        scoring: How the task is scored: whole, exact, json, contains or chrf. Or FILE.py:NAME, if
            the pipeline names that file. By default, as in the pipeline.
        prompt_column: The task's columns that make the prompt, if they have no usual name.
        answer_column: The task's column of right answers, if it has no usual name; or none.
        pipeline: The deployed pipeline, whose gates and rows judge this model. Leave it as it is.
        max_size: The most that an app may download, in MB, tokenizer included.
        calibration: A file of your training rows, on the worker, to quantise by and to choose
            tokens for.
        budget: The limits to meet: fp32, fp16, 8bit or 4bit; or task, which proves the file for
            the task alone. By default, the recipe's.
        attempts: How many more files to try, to mend a failed gate. By default, the pipeline's.
        sweep: Try each recipe at several sizes, and publish only the smallest file that passes.
        sizes: Sweep over these downloads, in MB, such as "65, 80".
    """
    if not recipes:
        return _refused("recipes: none is chosen. Choose at least one.")
    models = {"model": model, "base": base.strip() or None}
    recipe_keys = {
        "vocabulary": vocabulary,
        "languages": languages.strip() or None,
        "max_size": max_size,
        "calibration": calibration.strip() or None,
        "budget": budget.strip() or None,
    }
    recipe_keys = {key: value for key, value in recipe_keys.items() if value is not None}
    keys: dict[str, Any] = {
        "models": models,
        "recipes": [{"base": name} for name in recipes],
        "attempts": attempts,
        "sweep": sizes.strip() or sweep,
        "context": context,
        "targets": to.strip() or None,
    }
    keys["chat_template_kwargs"] = chat_template_kwargs.strip() or None
    keys["gates"] = gates
    keys["task"] = task.strip() or None
    keys["scoring"] = scoring.strip() or None
    keys["prompt_column"] = [name for name in prompt_column.split(",") if name.strip()]
    keys["answer_column"] = answer_column.strip() or None
    try:
        asked = document.validate(Pipeline, keys | resources.model_dump())
        asked = asked.but(recipes=with_keys(asked.recipes, recipe_keys))
        if pipeline:
            asked = held_to(document.validate(Pipeline, pipeline), asked, "budget" in recipe_keys)
        matrix = _matrix(asked, force, waive)
    except EdgeproofError as error:
        key, colon, fault = str(error).partition(":")
        return _refused(_field(key) + colon + fault)
    return run_matrix(Run(matrix))


@flow(name="edgeproof-pipeline", persist_result=False)
def run(pipeline: dict[str, Any], force: bool = False) -> State[Any]:
    """Resolve each model's current revision, and convert and publish what has changed.

    Args:
        pipeline: The keys of a pipeline file. Paths are read on the worker.
        force: Make every stage again, though it is cached, and publish what was rolled back.
    """
    try:
        matrix = _matrix(document.validate(Pipeline, pipeline), force)
    except EdgeproofError as error:
        return _refused(str(error))
    return run_matrix(Run(matrix))


def _matrix(pipeline: Pipeline, force: bool, waive: str = "") -> Matrix:
    check_code_is_allowed(pipeline)
    return Matrix(pipeline, force=force, waive=waive)


def _field(key: str) -> str:
    """The form's name for a key. The form has no lists, so places in them are left out."""
    if " " in key:  # The message starts with no key.
        return key
    plain = re.sub(r"\[\d+\]", "", key)
    return FIELDS.get(plain, plain)


def _refused(reason: str) -> State[Any]:
    return failed(printable(redact(reason)), name="Refused")
