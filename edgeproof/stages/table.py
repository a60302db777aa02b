"""Every stage, in the order that they run. Keys, Prefect's tasks and the gates follow from it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from edgeproof.data.task import task_tools
from edgeproof.formats import FORMATS
from edgeproof.kinds import KINDS
from edgeproof.quantize.goal import Goal
from edgeproof.records.evidence import Gate
from edgeproof.stages.footprint import fits_as_it_is
from edgeproof.stages.records import JobPlan

LONGER_PROBES = "longer-probes"
KEPT_APART = "kept-apart"
TASK_PARITY = "task-parity"
NOT_IN_THE_FILE = {
    "name",
    "description",
    "budget",
    "gates",
    "own_samples",
    "calibration",
    "vocabulary",
    "languages",
}
"""Keys of a recipe that change no byte, or that do so only through an earlier stage."""


@dataclass(frozen=True)
class Stage:
    name: str
    function: str
    """`module:function` in `steps/`. It takes a `StageInput`, and an empty folder to fill."""
    applies: Callable[[JobPlan], object]
    """Whether a job has this stage."""
    needs: tuple[str, ...] = ()
    """The stages whose output it reads, where the job has them."""
    settings: Callable[[JobPlan], object] = lambda plan: None
    """All else that shapes its output, but for the checkpoint and the code."""
    uses_format: bool = False
    """Whether it calls the code of the recipe's format."""
    gate: Gate | None = None
    """The gate that it writes evidence for. If its process crashes, the file has failed."""
    before_download: bool = False
    for_encoders: str | None = None
    """Its function for embedding models, rerankers and classifiers, if they have it."""

    def path(self, for_encoders: bool) -> str:
        function = self.for_encoders if for_encoders else None
        return f"edgeproof.stages.steps.{function or self.function}"


def balances(plan: JobPlan) -> bool:
    """Whether the number of tokens is measured. What fits `max_size` as it is keeps them all."""
    recipe = plan.job.recipe
    return recipe.vocabulary == "auto" and not fits_as_it_is(plan.checkpoint, recipe)


def trims(plan: JobPlan) -> bool:
    kept = plan.job.recipe.kept_tokens
    rows = plan.checkpoint.text_config().get("vocab_size") or math.inf
    return balances(plan) or (kept is not None and kept < rows)


def _converts(plan: JobPlan) -> bool:
    return plan.artifact is None


def _on_demand(plan: JobPlan) -> bool:
    return False


def _file(plan: JobPlan, role: str) -> object:
    """A file of the user's rows, by its name, its contents and the columns that are read."""
    file = plan.job.row_files.get(role)
    return file and (file.path.name, plan.files[file.path], file.columns)


def _every_file(plan: JobPlan) -> object:
    return {role: _file(plan, role) for role in plan.job.row_files}


def _choice_of_tokens(plan: JobPlan) -> object:
    recipe = plan.job.recipe
    return plan.artifact_digest or (recipe.vocabulary, recipe.languages, _file(plan, "calibration"))


def _balance(plan: JobPlan) -> object:
    """With a `max_size`, also what shapes the bits that the tokens compete with."""
    recipe = plan.job.recipe
    sizing = {"bits", "max_size", "bits_per_weight", "group_size", "head_bits", "route", "seed"}
    methods = sorted({"rotate", "gptq", "awq"}.intersection(recipe.methods))
    bits = recipe.max_size and (recipe.model_dump(include=sizing), methods, plan.context)
    return _choice_of_tokens(plan), plan.job.gates.max_vocabulary_loss, bits


def _judges_of_tokens(plan: JobPlan) -> object:
    return plan.job.recipe.languages, _every_file(plan), plan.job.task and plan.context


def _sample(plan: JobPlan) -> object:
    recipe = plan.job.recipe
    sample = (recipe.calibration_tokens, recipe.seed, recipe.own_samples)
    return _file(plan, "calibration"), *sample, *_of_encoder(plan, plan.context)


def _of_encoder(plan: JobPlan, *settings: object) -> tuple[object, ...]:
    """Settings that shape a stage only for an encoder."""
    return settings if plan.encoding else ()


def _recipe(plan: JobPlan) -> dict[str, object]:
    recipe = plan.job.recipe
    return recipe.model_dump(exclude=NOT_IN_THE_FILE) | {"methods": sorted(set(recipe.methods))}


def _quantization(plan: JobPlan) -> object:
    lowering_keys = plan.job.recipe.LOWERING_KEYS
    keys = {key: value for key, value in _recipe(plan).items() if key not in lowering_keys}
    if plan.encoding:
        return keys, Goal.of_encoder(plan.kind, plan.job.gates)
    return keys, Goal.of(plan.job.recipe, plan.job.gates)


def _lowering(plan: JobPlan) -> object:
    traits = FORMATS[plan.job.recipe.format]
    settings = _recipe(plan)
    if traits.named_files:
        settings["name"] = plan.job.name
        settings["credits"] = plan.credits
    if traits.serves_chats and not plan.encoding:
        settings["tools"] = json.dumps(task_tools(plan.job.task_file))  # Their keys' order counts.
    return settings


def _scored_rows(plan: JobPlan, role: str) -> object:
    """A file that is scored, with the calibration file, whose rows are left out of it."""
    file = _file(plan, role)
    return file and (file, _file(plan, "calibration"))


def _runtimes(plan: JobPlan) -> object:
    traits = FORMATS[plan.job.recipe.format]
    return sorted(traits.missing_runtimes()), traits.serves_chats and _file(plan, "task")


def _gate(
    name: str,
    function: str = "gates:compare",
    settings: Callable[[JobPlan], object] = lambda plan: None,
    applies: Callable[[JobPlan], object] | None = None,
    gate: Gate | None = None,
    more_needs: tuple[str, ...] = (),
    for_encoders: str = "encoder_gates:compare",
) -> Stage:
    """A stage that runs the artifact. By default, a job has it if its kind of model does."""
    return Stage(
        name,
        function,
        applies=applies or (lambda plan: name in KINDS[plan.kind].gates),
        needs=("trim", "reference", "lower", *more_needs),
        settings=lambda plan: (plan.artifact_digest, settings(plan)),
        uses_format=True,
        gate=gate or cast(Gate, name),
        for_encoders=for_encoders,
    )


ROWS = (
    Stage(
        "route",
        "export:trace_stand_in",
        applies=_on_demand,
        settings=lambda plan: (plan.checkpoint.name, plan.context),
        before_download=True,
    ),
    Stage(
        "inspect",
        "gates:inspect",
        applies=_on_demand,
        settings=lambda plan: (plan.artifact_digest, plan.context),
        uses_format=True,
    ),
    Stage(
        "rows",
        "rows:check_rows",
        applies=lambda plan: plan.job.row_files and not plan.encoding,
        settings=lambda plan: (_every_file(plan), plan.context),
    ),
    Stage("balance", "balance:balance", applies=balances, settings=_balance, uses_format=True),
    Stage("trim", "trim:trim", applies=trims, needs=("balance",), settings=_choice_of_tokens),
    Stage(
        "vocabulary",
        "trim:judge_vocabulary",
        applies=trims,
        needs=("trim",),
        settings=_judges_of_tokens,
        gate="vocabulary",
    ),
    Stage(
        "export",
        "export:export",
        for_encoders="encoder_files:export",
        applies=_converts,
        needs=("trim",),
        settings=lambda plan: plan.context,
    ),
    Stage(
        "accept",
        "convert:accept",
        for_encoders="encoder_files:accept",
        applies=_converts,
        needs=("trim", "export"),
        settings=_lowering,
        uses_format=True,
    ),
    Stage(
        "reference",
        "original:reference",
        for_encoders="encoder_gates:reference",
        applies=lambda plan: True,
        needs=("trim",),
        settings=lambda plan: (plan.context, *_of_encoder(plan, _scored_rows(plan, "evaluation"))),
    ),
    Stage(
        "answers",
        "original:answers",
        for_encoders="encoder_gates:answers",
        applies=lambda plan: plan.job.task,
        settings=lambda plan: (
            _file(plan, "task"),
            plan.context,
            *_of_encoder(plan, _file(plan, "calibration")),
        ),
    ),
    Stage(
        "calibrate",
        "calibrate:calibrate",
        for_encoders="encoder_files:calibrate",
        applies=lambda plan: _converts(plan) and plan.job.recipe.calibrated,
        needs=("trim",),
        settings=_sample,
    ),
    Stage(
        "quantize",
        "convert:quantize",
        for_encoders="encoder_files:quantize",
        applies=lambda plan: _converts(plan) and plan.job.recipe.quantized,
        needs=("trim", "export", "calibrate"),
        settings=_quantization,
        uses_format=True,
    ),
    Stage(
        "lower",
        "convert:lower",
        for_encoders="encoder_files:lower",
        applies=_converts,
        needs=("trim", "export", "quantize"),
        settings=_lowering,
        uses_format=True,
    ),
    _gate("parity", settings=lambda plan: _scored_rows(plan, "evaluation")),
    _gate(LONGER_PROBES, applies=_on_demand, gate="parity"),
    _gate("long-context"),
    _gate("generation"),
    _gate("runtime", "gates:runtime", _runtimes, for_encoders="encoder_gates:runtime"),
    _gate(
        "task",
        "gates:task",
        for_encoders="encoder_gates:task",
        settings=lambda plan: _scored_rows(plan, "task"),
        applies=lambda plan: plan.job.task,
    ),
    _gate(
        TASK_PARITY,
        "gates:task_parity",
        settings=lambda plan: _scored_rows(plan, "task"),
        applies=lambda plan: plan.job.recipe.budget == "task",
        gate="parity",
        more_needs=("answers",),
    ),
    _gate(KEPT_APART, applies=_on_demand, gate="parity"),
)
STAGES = {stage.name: stage for stage in ROWS}
GATES = tuple(stage.name for stage in ROWS if stage.gate)
