"""The stages that run the original, once for all recipes."""

from pathlib import Path

from edgeproof.checkpoint.device import on_device
from edgeproof.checkpoint.load import window_of
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checks.answering import answer_in_batches
from edgeproof.data.questions import questions
from edgeproof.records.task import ANSWERS
from edgeproof.stages.records import SIDECARS, StageInput
from edgeproof.stages.steps.source import checkpoint_of, function_of_kind, load, load_checked


def reference(given: StageInput, folder: Path) -> None:
    """Write the probes, with what the original makes of them."""
    context = given.plan.context
    model = load_checked(given, generating=True)
    tokenizer = write_sidecars(checkpoint_of(given), model, folder / SIDECARS)
    write_reference = function_of_kind(given)
    with on_device(model, given.plan.job.device):
        write_reference(model, tokenizer, context, window_of(model.config, context), folder)


def answers(given: StageInput, folder: Path) -> None:
    """Write its answers to the task, with its whole vocabulary."""
    plan = given.plan
    assert plan.job.task_file
    model = load(given, generating=True)
    tokenizer = write_sidecars(plan.checkpoint, model, folder / SIDECARS)
    asked = list(questions(plan.job.task_file, tokenizer, plan.context))
    with on_device(model, plan.job.device):
        answer_in_batches(model, tokenizer, asked).write(folder / ANSWERS)
