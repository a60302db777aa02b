"""The stage that holds the user's rows against the model's tokenizer. It reads no weights."""

from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checkpoint.sidecars import write_tokenizer
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.data.questions import questions
from edgeproof.data.templates import check_chats
from edgeproof.stages.records import StageInput


def check_rows(given: StageInput, folder: Path) -> None:
    """Refuse a row that the template rejects, or that the context cannot hold."""
    job = given.plan.job
    with TemporaryDirectory() as name:
        write_tokenizer(given.plan.checkpoint, Path(name))
        tokenizer = Tokenizer(Path(name))
        for file in job.row_files.values():
            check_chats(file, tokenizer)
        if job.task_file:
            list(questions(job.task_file, tokenizer, given.plan.context))
