"""The stages that run an artifact in its runtime, and write what they find."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from edgeproof import formats
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.answering import answer
from edgeproof.checks.closeness import on_task_rows
from edgeproof.checks.runner import Runner
from edgeproof.checks.text_generation import GateInput
from edgeproof.checks.tokenizer import check_tokenizer
from edgeproof.data.questions import Question, questions
from edgeproof.errors import RunnerError
from edgeproof.formats.interface import Subject
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.records.task import ANSWERS, Answers
from edgeproof.stages.records import DECLARED_CONTEXT, EVIDENCE, SIDECARS, StageInput
from edgeproof.stages.steps.source import checkpoint_of, function_of_kind, load


def compare(given: StageInput, folder: Path) -> None:
    """Any gate in which the kind of model holds the artifact against the original."""
    job = given.plan.job
    sides = GateInput(
        load=lambda: _open(given),
        original=load(given),
        tokenizer=_source_tokenizer(given),
        reference_folder=given.inputs["reference"],
        evaluation=job.evaluation_file,
        calibration=job.calibration_file,
    )
    measure = function_of_kind(given)
    measured(given, lambda: measure(sides)).write(folder / EVIDENCE)


def runtime(given: StageInput, folder: Path) -> None:
    plan = given.plan
    file = model_file(given)
    artifact_folder = formats.FORMATS[plan.job.recipe.format].folder_of(file)
    # First, so that a wrong tokenizer is named as the cause.
    evidence = check_tokenizer(artifact_folder, checkpoint_of(given), bool(plan.artifact))
    subject = Subject(
        file=file,
        context=plan.context,
        tokenizer=_source_tokenizer(given),
        model=load(given),
        tools=given.tools,
        task=plan.job.task_file,
    )
    target = formats.get(plan.job.recipe.format)
    evidence += measured(given, lambda: target.check_runtime(subject))
    evidence.write(folder / EVIDENCE)


def task(given: StageInput, folder: Path) -> None:
    """Write the answers. They are scored with the verdict, so another scoring runs no model."""
    tokenizer = _source_tokenizer(given)
    asked = _questions(given, tokenizer)

    def write_answers() -> Evidence:
        answer(_open(given), tokenizer, asked).write(folder / ANSWERS)
        return Evidence()

    measured(given, write_answers).write(folder / EVIDENCE)


def task_parity(given: StageInput, folder: Path) -> None:
    tokenizer = _source_tokenizer(given)
    asked = _questions(given, tokenizer)
    original = Answers.read(given.inputs["answers"] / ANSWERS)

    def measure() -> Evidence:
        return on_task_rows(_open(given), load(given), tokenizer, asked, original)

    measured(given, measure).write(folder / EVIDENCE)


def _questions(given: StageInput, tokenizer: Tokenizer) -> list[Question]:
    job = given.plan.job
    assert job.task_file
    return list(questions(job.task_file, tokenizer, given.plan.context, job.calibration_file))


def inspect(given: StageInput, folder: Path) -> None:
    """Write the context that a file declares. One that does not load fails its gates later."""
    context = given.plan.context
    with suppress(RunnerError):
        context = _open(given).context
    (folder / DECLARED_CONTEXT).write_text(str(context))


def measured(given: StageInput, measure: Callable[[], Evidence]) -> Evidence:
    """What `measure` finds, or a failed check if the runtime rejects the file."""
    try:
        return measure()
    except RunnerError as error:
        message = str(error).replace(f"{model_file(given).parent}{os.sep}", "")
        assert given.gate
        failure = confirm(given.gate, "runs", False, message, error.position)
        return Evidence(measurements=(failure,))


def model_file(given: StageInput) -> Path:
    traits = formats.FORMATS[given.plan.job.recipe.format]
    return given.plan.artifact or traits.model_files(given.inputs["lower"])[0]


def _open(given: StageInput) -> Runner:
    target = formats.get(given.plan.job.recipe.format)
    return target.load(model_file(given), given.plan.context)


def _source_tokenizer(given: StageInput) -> Tokenizer:
    return Tokenizer(given.inputs["reference"] / SIDECARS)
