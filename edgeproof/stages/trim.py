"""The stage that makes a checkpoint with fewer tokens, and the gate that checks it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.load import check_finite, load_model
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checkpoint.source import Checkpoint, locate
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.trimming import Side
from edgeproof.checks.vocabulary import check_vocabulary
from edgeproof.config.languages import DEFAULT_LANGUAGES
from edgeproof.data.messages import as_text, text_of
from edgeproof.data.overlap import held_out
from edgeproof.data.questions import questions
from edgeproof.data.rows import Row, read_rows
from edgeproof.data.sampling import sampled_rows, sampled_texts
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.stages.execute import StageInput
from edgeproof.stages.package import EVIDENCE
from edgeproof.vocabulary.choice import choose, held_out_text, ranked
from edgeproof.vocabulary.pieces import Pieces
from edgeproof.vocabulary.settings import FILES, named_ids
from edgeproof.vocabulary.trim import write_trimmed
from edgeproof.workspace import Workspace

OF_THE_WHOLE = ("rows", "trim", "vocabulary", "answers")
"""The stages that are given the original. Every other takes the trimmed checkpoint for it."""
CHOSEN_FROM = 2**23
"""The most characters of the calibration file that tokens are chosen from."""
MEASURED = 2**19
"""The most that are read from each of the user's files to judge the choice."""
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
    own = []
    if job.calibration_file:  # The task and the evaluation text judge the choice.
        rows = read_rows(job.calibration_file)
        texts = sampled_texts(rows, whole.tokenizer, CHOSEN_FROM // 4, SPAN)
        own.append(_first(texts, CHOSEN_FROM))
    wanted = ranked(whole, pieces, own, job.recipe.languages or DEFAULT_LANGUAGES)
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
    _check_task_still_fits(given, trimmed.tokenizer)
    check_vocabulary(whole, trimmed, _judged_texts(given)).write(folder / EVIDENCE)


def _check_task_still_fits(given: StageInput, tokenizer: Tokenizer) -> None:
    job = given.plan.job
    if not job.task_file:
        return
    try:
        list(questions(job.task_file, tokenizer, given.plan.context, job.calibration_file))
    except InputError as error:
        raise InputError(f"With the smaller vocabulary, {error}") from None


def _trimmed(given: StageInput) -> Checkpoint:
    found = locate(str(given.inputs["trim"]), Workspace.open())
    whole = given.plan.checkpoint
    return found.but(name=whole.name, chat_template_kwargs=whole.chat_template_kwargs)


def _judged_texts(given: StageInput) -> dict[str, list[str]]:
    """Samples of the user's files by their roles, and text in each of their languages."""
    job = given.plan.job
    texts = {}
    for role, file in job.row_files.items():
        rows = read_rows(file) if role == "calibration" else held_out(file, job.calibration_file)
        texts[role] = _first(map(_words, sampled_rows(rows, MEASURED // 4, SPAN)), MEASURED)
    languages = job.recipe.languages
    if not languages and not texts and not given.artifact:
        languages = DEFAULT_LANGUAGES
    return texts | {language: held_out_text(language) for language in languages}


def _words(row: Row) -> str:
    """Its text, or its last question and answer. A system prompt in every row would drown them."""
    if row.text is not None:
        return row.text
    turns = [text_of(message) for message in row.prompt[-1:]]
    if row.answer:
        turns.append(text_of(row.answer))
        turns += [as_text(call["function"]) for call in row.answer.get("tool_calls", ())]
    return "\n".join(filter(None, turns))[: 2 * SPAN]


def _first(texts: Iterable[str], characters: int) -> list[str]:
    """The first texts, until they hold this many characters."""
    taken = []
    for text in texts:
        taken.append(text)
        characters -= len(text)
        if characters <= 0:
            break
    return taken
