"""What a deployed pipeline asks of the runs that its server starts."""

import os
from pathlib import Path

from edgeproof.config.pipeline import Model, Pipeline, gates_of
from edgeproof.config.recipe import Recipe
from edgeproof.config.scoring import Function
from edgeproof.config.target import Target
from edgeproof.errors import InputError
from edgeproof.text.names import origin_of, safe_name

ALLOWED_FILES = "EDGEPROOF_SCORING_FILES"
"""A worker's variable: the files whose scoring functions a run may name, listed as in PATH."""


def held_to(served: Pipeline, asked: Pipeline, own_budget: bool = False) -> Pipeline:
    """The form's pipeline of one model, under the gates and the rows of the deployed one.

    Gates that are set for one model, recipe or target apply where the form names the same.
    With `own_budget`, the form's budget takes the place of such a recipe's.
    """
    (model,) = asked.models
    own = next((each for each in served.models if _is_same(each, model)), model)
    served_recipes = own.recipes or served.recipes
    counts = (asked.attempts, own.attempts, served.attempts)
    changes: dict[str, object] = {
        "attempts": next((count for count in counts if count is not None), None),
        "gates": asked.gates.over(own.gates.over(served.gates)),
        "recipes": tuple(_gated(each, served_recipes, own_budget) for each in asked.recipes),
        "evaluation": own.evaluation or served.evaluation,
        "scoring": asked.scoring or own.scoring or served.scoring,
    }
    targets = (served.targets if own.targets is None else own.targets) or ()
    changes["targets"] = tuple(_limited(each, targets) for each in asked.targets or ())
    if not asked.task:  # The names of columns go with their file.
        changes["task"] = own.task or served.task
        changes["prompt_column"] = asked.prompt_column or own.prompt_column or served.prompt_column
        changes["answer_column"] = asked.answer_column or own.answer_column or served.answer_column
    return asked.but(**changes)


def _is_same(served: Model, asked: Model) -> bool:
    """Whether it has the same source, or would take the other's place in a target."""
    name = served.name or safe_name(served.model)
    return origin_of(served.model) == origin_of(asked.model) or name == safe_name(asked.model)


def _gated(recipe: Recipe, served: tuple[Recipe, ...], own_budget: bool) -> Recipe:
    for each in served:
        if each.name == recipe.name:
            budget = recipe.budget if own_budget else each.budget
            return recipe.but(gates=gates_of(each.but(budget=budget)))
    return recipe


def _limited(target: Target, served: tuple[Target, ...]) -> Target:
    for each in served:
        if each.to == target.to:
            return each.but(private=target.private)
    return target


def scoring_files(pipeline: Pipeline) -> list[Path]:
    """The files of the scoring functions that it names."""
    scorings = (each.scoring for each in (pipeline, *pipeline.models))
    return [scoring.path for scoring in scorings if isinstance(scoring, Function)]


def allowing(pipeline: Pipeline) -> dict[str, str]:
    """The variable with which a worker runs its functions, and any that are allowed here."""
    files = [*_allowed(), *scoring_files(pipeline)]
    return {ALLOWED_FILES: os.pathsep.join(map(str, files))} if files else {}


def check_code_is_allowed(pipeline: Pipeline) -> None:
    """A run's parameters come from whoever can start it, and must not choose the code that runs."""
    allowed = {path.resolve() for path in _allowed()}
    for path in scoring_files(pipeline):
        if path.resolve() not in allowed:
            raise InputError(
                f"scoring: this worker may not run {path}. Name the function in the pipeline file "
                f"that is deployed, or add its file to {ALLOWED_FILES} on the worker."
            )


def _allowed() -> list[Path]:
    return [Path(name) for name in os.environ.get(ALLOWED_FILES, "").split(os.pathsep) if name]
