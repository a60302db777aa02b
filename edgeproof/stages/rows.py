"""Refuse a job whose rows cannot serve its limits, before any heavy work."""

from pathlib import Path

from edgeproof.checks.baseline import check_task_can_tell
from edgeproof.checks.scorer import Scorer
from edgeproof.checks.task_budget import rows_needed
from edgeproof.config.pipeline import Job, Overrides
from edgeproof.config.rows import Columns, RowFile
from edgeproof.data.columns import listed
from edgeproof.data.labelled import read_examples
from edgeproof.data.labelled_task import held_out, task_examples
from edgeproof.data.overlap import left_out, shared_rows
from edgeproof.data.rows import read_rows
from edgeproof.data.task import task_rows, unread_columns
from edgeproof.errors import InputError
from edgeproof.records.encoding import Encoding
from edgeproof.records.task import ANSWERS, Answers


def check_has_files(job: Job) -> None:
    """Refuse a key that is about a file which the job lacks."""
    drop = job.gates.max_task_drop or 0
    is_tightened = drop < (job.recipe.default_gates.max_task_drop or 0)
    needs = {
        "gates.max_evaluation_kl": (job.gates.max_evaluation_kl, "evaluation"),
        "gates.min_task_score": (job.gates.min_task_score, "task"),
        "gates.max_task_drop": (drop if is_tightened else None, "task"),
        "scoring": (job.scoring, "task"),
        "max_task_regression": (_task_regression(job), "task"),
    }
    for key, (value, rows) in needs.items():
        if value is not None and not getattr(job, rows):
            raise InputError(f"{key}: {job.name} has no {rows} file. Give one, or remove the key.")
    if job.columns != Columns() and not job.row_files:
        key = "prompt_column" if job.columns.prompt else "answer_column"
        raise InputError(f"{key}: {job.name} has no file of rows. Give one, or remove the key.")


def check_has_task(given: Overrides) -> None:
    """Refuse a key that is about a task, in a command that was given none."""
    if given.evaluation is None and given.gates.max_evaluation_kl is not None:
        raise InputError("gates.max_evaluation_kl: there is no evaluation file. Remove the key.")
    keys = {
        "gates.min_task_score": given.gates.min_task_score,
        "gates.max_task_drop": given.gates.max_task_drop,
        "prompt_column": given.prompt_column or None,
        "answer_column": given.answer_column,
    }
    for key, value in keys.items():
        if value is not None and not given.task:
            raise InputError(f"{key}: there is no task file. Give one, or remove the key.")


class RowChecks:
    """Reads the user's files once for all the jobs that use them alike."""

    def __init__(self) -> None:
        self.found: dict[object, list[str]] = {}

    def warnings(self, job: Job, encoding: Encoding | None) -> list[str]:
        """Refuse a bad row, and return warnings. They are published, so they name no path."""
        limits = (job.gates.max_evaluation_kl, job.gates.min_task_score, _task_regression(job))
        least = job.recipe.budget == "task" and rows_needed(job.gates)
        reading = (
            job.scoring,
            least,
            encoding and (encoding.kind, encoding.labels, encoding.activation),
        )
        key = (*job.row_files.items(), *reading, *(limit is None for limit in limits))
        if key not in self.found:
            self.found[key] = check_rows(job, encoding)
        return self.found[key]


def check_rows(job: Job, encoding: Encoding | None) -> list[str]:
    """Refuse a bad row in any of the job's files, and return warnings."""
    if encoding:
        return _check_examples(job, encoding)
    warnings = []
    if job.recipe.budget == "task":
        _check_enough_rows(job)
    if job.task_file:
        warnings += _check_task(job, job.task_file)
    if job.evaluation_file:
        warnings += _check_evaluation(job, job.evaluation_file)
    if job.calibration_file and not job.task and not job.evaluation:  # Those read it too.
        _count(job.calibration_file)
    return warnings


def _check_examples(job: Job, encoding: Encoding) -> list[str]:
    """The same for an encoder, whose rows have other columns."""
    calibration = job.calibration_file
    if job.task_file:
        examples = task_examples(job.task_file, encoding, calibration)
        if not any(each.has_answer for each in examples):
            _refuse_scores(job, job.task_file)
    warnings = []
    for file in job.row_files.values():
        examples = read_examples(file, encoding)
        if calibration and file != calibration:
            shared = len(examples) - len(held_out(examples, calibration, encoding))
            warnings += [left_out(shared, len(examples), file, calibration)] if shared else []
    return warnings


def _check_enough_rows(job: Job) -> None:
    needed = rows_needed(job.gates)
    if not job.task_file:
        raise InputError(
            f"budget: task judges a file on your own rows, and {job.name} has none. "
            f"Give {needed} or more with --task, or use another budget."
        )
    rows = len(task_rows(job.task_file, job.calibration_file))
    if rows < needed:
        raise InputError(
            f"budget: task needs {needed} rows to tell whether a file has kept its task, and "
            f"{job.task_file.path} has {rows} that calibration does not use. Add rows, or use "
            "another budget."
        )


def _check_evaluation(job: Job, file: RowFile) -> list[str]:
    total = _count(file)
    calibration = job.calibration_file
    shared = len(shared_rows(file, calibration)) if calibration else 0
    if not calibration or not shared:
        return []
    warning = left_out(shared, total, file, calibration)
    if shared == total and job.gates.max_evaluation_kl is not None:
        raise InputError(f"gates.max_evaluation_kl: it cannot be applied. {warning}")
    return [warning]


def _check_task(job: Job, file: RowFile) -> list[str]:
    calibration = job.calibration_file
    rows = task_rows(file, calibration)
    if Scorer(job.scoring).needs_expected and not any(row.answer for row in rows):
        _refuse_scores(job, file)
    warnings = []
    total = _count(file)
    if calibration and len(rows) < total:
        warnings.append(left_out(total - len(rows), total, file, calibration))
    unread = unread_columns(rows)
    if unread and file.columns == Columns():
        warnings.append(
            f"These columns of {file.path.name} are not read: {listed(unread)}. If the task needs "
            "one, name it with prompt_column or answer_column."
        )
    return warnings


def _refuse_scores(job: Job, file: RowFile) -> None:
    """For rows with no right answers: refuse whatever needs a score."""
    is_graded = job.scoring == "chrf" or not isinstance(job.scoring, str | None)
    keys = {
        "gates.min_task_score": job.gates.min_task_score is not None,
        "max_task_regression": _task_regression(job) is not None,
        "scoring": is_graded,
    }
    for key, is_set in keys.items():
        if is_set:
            raise InputError(
                f"{key}: no row of {file.path} has a right answer, so it gives no score, only "
                "agreement with the original. Add the answers, or remove the key."
            )


def check_original(job: Job, answers: Path) -> None:
    """Refuse a task that would pass a broken file. `answers` is the folder of the original's."""
    assert job.task_file
    original = Answers.read(answers / ANSWERS)
    rows = list(original.rows)
    if not original.measure:  # An encoder's original has left out calibration's rows already.
        judged = {row.index for row in task_rows(job.task_file, job.calibration_file)}
        rows = [row for row in rows if row.index in judged]
    scorer = Scorer(job.scoring, original.measure)
    check_task_can_tell(rows, scorer, job.gates, job.task_file.path.name)


def _task_regression(job: Job) -> float | None:
    """The first such limit that a target sets."""
    limits = (target.max_task_regression for target in job.targets)
    return next((limit for limit in limits if limit is not None), None)


def _count(file: RowFile) -> int:
    return sum(1 for _ in read_rows(file))
