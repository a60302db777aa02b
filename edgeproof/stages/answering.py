"""Let an artifact answer some rows by itself, with no original: to compare two, or two releases."""

from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.config.rows import RowFile
from edgeproof.data.labelled_task import task_examples
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.locate import encoding_beside
from edgeproof.process.children import Children
from edgeproof.process.count import OnCount, counting_into
from edgeproof.records.base import Record
from edgeproof.records.task import ANSWERS, Answers
from edgeproof.workspace import Workspace

ANSWERERS = Children(f"{__name__}:perform")
MINUTES = 240


class AnswerRequest(Record):
    artifact: Path
    task: RowFile
    calibration: RowFile | None = None
    """Rows that it shares with the task are left out."""


def answers_of(request: AnswerRequest, on_count: OnCount | None = None) -> Answers:
    with TemporaryDirectory() as name:
        folder = Path(name)
        log = Workspace.open().folder("logs") / f"answering-{folder.name}.log"
        ANSWERERS.call(f"Running {request.artifact.name}", request, folder, log, MINUTES, on_count)
        log.unlink()
        return Answers.read(folder / ANSWERS)


def perform(argument: str, folder: Path) -> None:
    """Write the artifact's answers. This runs in the child, which alone imports torch."""
    request = AnswerRequest.model_validate_json(argument)
    answers = _of_encoder if encoding_beside(request.artifact) else _of_decoder
    try:
        with counting_into(folder):
            answers(request).write(folder / ANSWERS)
    except RunnerError as error:
        raise InputError(f"{request.artifact} does not run: {error}") from None


def _of_decoder(request: AnswerRequest) -> Answers:
    from edgeproof.checks.answering import answer
    from edgeproof.data.questions import questions
    from edgeproof.formats.loaded import open_artifact

    runner, tokenizer = open_artifact(request.artifact)
    asked = list(questions(request.task, tokenizer, runner.context, request.calibration))
    return answer(runner, tokenizer, asked)


def _of_encoder(request: AnswerRequest) -> Answers:
    from edgeproof.encoders.task import answer
    from edgeproof.formats.loaded_encoder import open_encoder

    model, reader = open_encoder(request.artifact)
    return answer(model, reader, task_examples(request.task, model.encoding, request.calibration))
