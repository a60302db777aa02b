"""The stages that run an encoder's original, and those that run its file."""

from collections.abc import Callable
from pathlib import Path

from edgeproof import formats
from edgeproof.checkpoint.reader import Reader
from edgeproof.data.labelled import read_examples
from edgeproof.data.labelled_task import held_out, task_examples
from edgeproof.encoders import gates
from edgeproof.encoders.original import original_of
from edgeproof.encoders.outputs import FileRunner, Runner, Served
from edgeproof.encoders.probes import probes_for
from edgeproof.encoders.reference import Reference, write_reference
from edgeproof.encoders.sidecars import load_program
from edgeproof.encoders.task import answer
from edgeproof.formats.encoder_interface import EncoderFile, EncoderSubject, shipped_with
from edgeproof.records.encoding import Encoding
from edgeproof.records.evidence import Evidence
from edgeproof.records.task import ANSWERS
from edgeproof.stages.records import EVIDENCE, SIDECARS, StageInput
from edgeproof.stages.steps.gates import measured, model_file

MEASURES: dict[str, Callable[[Runner, Reference], Evidence]] = {
    "parity": gates.parity,
    "long-context": gates.long_context,
    "kept-apart": gates.kept_apart,
}


def reference(given: StageInput, folder: Path) -> None:
    """Write the probes, with what the original makes of them."""
    plan = given.plan
    job = plan.job
    encoding = _encoding(given)
    program = load_program(plan.checkpoint, plan.context, folder / SIDECARS)
    examples = read_examples(job.evaluation_file, encoding) if job.evaluation_file else []
    probes = probes_for(
        encoding, program.reader, held_out(examples, job.calibration_file, encoding)
    )
    write_reference(original_of(plan.checkpoint, program.encoder, job.device), probes, folder)


def answers(given: StageInput, folder: Path) -> None:
    plan = given.plan
    job = plan.job
    assert job.task_file
    program = load_program(plan.checkpoint, plan.context, folder / SIDECARS)
    original = original_of(plan.checkpoint, program.encoder, job.device)
    examples = task_examples(job.task_file, _encoding(given), job.calibration_file)
    answer(original, program.reader, examples).write(folder / ANSWERS)


def compare(given: StageInput, folder: Path) -> None:
    file = _file(given)
    reference = _reference(given, file)

    def measure() -> Evidence:
        runner = _open(given, file)
        reference.leave_out_misread(runner, _source(given))
        return MEASURES[given.stage](runner, reference)

    measured(given, measure).write(folder / EVIDENCE)


def runtime(given: StageInput, folder: Path) -> None:
    file = _file(given)
    subject = EncoderSubject(file, _reference(given, file), _source(given), given.tools)
    target = formats.get_for_encoders(given.plan.job.recipe.format)
    measured(given, lambda: target.check_runtime(subject)).write(folder / EVIDENCE)


def task(given: StageInput, folder: Path) -> None:
    job = given.plan.job
    assert job.task_file
    file = _file(given)
    examples = task_examples(job.task_file, _encoding(given), job.calibration_file)

    def write_answers() -> Evidence:
        model = Served(_open(given, file), file.encoding)
        answer(model, file.reader, examples).write(folder / ANSWERS)
        return Evidence()

    measured(given, write_answers).write(folder / EVIDENCE)


def _encoding(given: StageInput) -> Encoding:
    assert given.plan.encoding
    return given.plan.encoding


def _source(given: StageInput) -> Reader:
    return Reader(given.inputs["reference"] / SIDECARS, given.plan.context)


def _file(given: StageInput) -> EncoderFile:
    path = model_file(given)
    folder = formats.FORMATS[given.plan.job.recipe.format].folder_of(path)
    return shipped_with(path, folder, _encoding(given), _source(given))


def _reference(given: StageInput, file: EncoderFile) -> Reference:
    return Reference(given.inputs["reference"], _encoding(given), file.encoding)


def _open(given: StageInput, file: EncoderFile) -> FileRunner:
    return formats.get_for_encoders(given.plan.job.recipe.format).load(file)
