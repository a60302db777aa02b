"""The stage that makes a checkpoint with fewer tokens, and the gate that checks it."""

import json
from contextlib import suppress
from itertools import accumulate, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.load import check_finite, load_model
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checkpoint.source import Checkpoint, locate
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.vocabulary import Side, check_vocabulary
from edgeproof.config.languages import DEFAULT_LANGUAGES
from edgeproof.config.pipeline import Job
from edgeproof.data.rows import read_rows
from edgeproof.data.windows import sampled_texts
from edgeproof.formats import FORMATS
from edgeproof.stages.execute import StageInput
from edgeproof.stages.package import EVIDENCE
from edgeproof.vocabulary.choice import choose, ranked
from edgeproof.vocabulary.pieces import Pieces
from edgeproof.vocabulary.settings import FILES, named_ids
from edgeproof.vocabulary.trim import write_trimmed
from edgeproof.workspace import Workspace

OF_THE_WHOLE = ("trim", "vocabulary", "answers")
"""The stages that are given the original. Every other takes the trimmed checkpoint for it."""
CHOSEN_FROM, MEASURED = 2**23, 2**19
"""The most characters that are read from each of the user's files."""
SPAN = 1024


def with_trimmed(given: StageInput) -> StageInput:
    if "trim" not in given.inputs or given.stage in OF_THE_WHOLE:
        return given
    return given.but(plan=given.plan.but(checkpoint=_trimmed(given)))


def trim(given: StageInput, folder: Path) -> None:
    job, checkpoint = given.plan.job, given.plan.checkpoint
    model = load_model(checkpoint)
    check_finite(checkpoint.name, model)
    with TemporaryDirectory() as name:
        whole = Side(model, write_sidecars(checkpoint, model, sidecars := Path(name) / "source"))
        pieces = Pieces(whole.tokenizer.backend)
        settings = [model.config.to_dict(), *(read_json(sidecars / name) for name in FILES)]
        named = {token for each in settings for token in named_ids(each) if token in pieces.texts}
        required = pieces.required() | named | set(whole.tokenizer.prefix)
        if given.artifact:  # It was trimmed elsewhere, and its tokenizer says what was kept.
            shipped = Tokenizer(FORMATS[job.recipe.format].folder_of(given.artifact))
            found = shipped.backend.get_vocab().keys() & pieces.ids
            kept = sorted(required | {pieces.ids[text] for text in found})
        else:
            kept = _chosen(given, whole, pieces, required)
        write_trimmed(model, pieces, kept, sidecars, folder)


def _chosen(given: StageInput, whole: Side, pieces: Pieces, required: set[int]) -> list[int]:
    """Remembered, since rounding may decide a last place, and later stages can outlive this one."""
    job, memo = given.plan.job, given.tools / "kept" / given.plan.stage_keys["trim"]
    with suppress(OSError, ValueError):
        return list(json.loads(memo.read_bytes()))
    assert job.recipe.vocabulary
    own = _own_texts(job.but(evaluation=None), whole.tokenizer, CHOSEN_FROM).values()
    wanted = ranked(whole, pieces, [*own], job.recipe.languages or DEFAULT_LANGUAGES)
    kept = choose(pieces, required, wanted, job.recipe.vocabulary, whole.model.config.vocab_size)
    memo.parent.mkdir(exist_ok=True)
    memo.write_text(json.dumps(kept))
    return kept


def vocabulary(given: StageInput, folder: Path) -> None:
    with TemporaryDirectory() as name:
        sides = []
        for part, checkpoint in (("whole", given.plan.checkpoint), ("trimmed", _trimmed(given))):
            model = load_model(checkpoint)
            sides.append(Side(model, write_sidecars(checkpoint, model, Path(name) / part)))
    whole, trimmed = sides
    own = _own_texts(given.plan.job, whole.tokenizer, MEASURED)
    check_vocabulary(whole, trimmed, own).write(folder / EVIDENCE)


def _trimmed(given: StageInput) -> Checkpoint:
    found = locate(str(given.inputs["trim"]), Workspace.open())
    whole = given.plan.checkpoint
    return found.but(name=whole.name, chat_template_kwargs=whole.chat_template_kwargs)


def _own_texts(job: Job, tokenizer: Tokenizer, characters: int) -> dict[str, list[str]]:
    def sample(path: Path) -> list[str]:
        texts = list(sampled_texts(read_rows(path), tokenizer, characters // 4, SPAN))
        ends = takewhile(lambda end: end < characters, accumulate(map(len, texts)))
        return texts[: len(list(ends)) + 1]

    paths = {"calibration": job.recipe.calibration, "task": job.task, "evaluation": job.evaluation}
    return {role: sample(path) for role, path in paths.items() if path}
