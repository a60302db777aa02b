"""Let an artifact answer some rows by itself, with no original: to compare two, or two releases."""

from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.config.rows import RowFile
from edgeproof.errors import InputError, RunnerError
from edgeproof.process.children import Children
from edgeproof.process.count import OnCount, counter
from edgeproof.records.base import Record
from edgeproof.records.task import ANSWERS, Answers
from edgeproof.workspace import Workspace

TRIALS = Children(f"{__name__}:perform")
MINUTES = 240


class Trial(Record):
    artifact: Path
    task: RowFile
    calibration: RowFile | None = None
    """Rows that it shares with the task are left out."""


def run_trial(trial: Trial, on_count: OnCount | None = None) -> Answers:
    with TemporaryDirectory() as name:
        folder = Path(name)
        log = Workspace.open().folder("logs") / f"trial-{folder.name}.log"
        TRIALS.call(f"Running {trial.artifact.name}", trial, folder, log, MINUTES, on_count)
        log.unlink()
        return Answers.read(folder / ANSWERS)


def perform(argument: str, folder: Path) -> None:
    """In the child, which alone imports torch."""
    from edgeproof.checks.answering import answer
    from edgeproof.data.questions import questions
    from edgeproof.formats.loaded import open_artifact

    trial = Trial.model_validate_json(argument)
    try:
        runner, tokenizer = open_artifact(trial.artifact)
        asked = list(questions(trial.task, tokenizer, runner.context, trial.calibration))
        answer(runner, tokenizer, asked, counter(folder)).write(folder / ANSWERS)
    except RunnerError as error:
        raise InputError(f"{trial.artifact} does not run: {error}") from None
