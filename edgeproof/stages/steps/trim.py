"""The stage that makes a checkpoint with fewer tokens, and the gate that checks it."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.load import check_finite, load_model
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.trimming import Side
from edgeproof.checks.vocabulary import check_vocabulary
from edgeproof.config.languages import DEFAULT_LANGUAGES
from edgeproof.config.pipeline import Job
from edgeproof.data.messages import as_text, text_of
from edgeproof.data.overlap import held_out
from edgeproof.data.questions import questions
from edgeproof.data.rows import Row, read_rows
from edgeproof.data.sampling import sampled_rows, sampled_texts
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.records.manifest import Balance
from edgeproof.stages.records import BALANCE, EVIDENCE, SIDECARS, StageInput
from edgeproof.stages.steps.source import checkpoint_of
from edgeproof.vocabulary.choice import built_in_text, choose, held_out_text, ranked
from edgeproof.vocabulary.pieces import Pieces
from edgeproof.vocabulary.settings import FILES, named_ids
from edgeproof.vocabulary.trim import write_trimmed

CHOSEN_FROM = 2**23
"""The most characters of the calibration file that tokens are chosen from."""
MEASURED = 2**19
"""The most that are read from each of the user's files to judge the choice."""
SPAN = 1024


def trim(given: StageInput, folder: Path) -> None:
    plan = given.plan
    model = load_model(plan.checkpoint)
    check_finite(plan.checkpoint.name, model)
    with TemporaryDirectory() as scratch:
        sidecars = Path(scratch) / SIDECARS
        whole = Side(model, write_sidecars(plan.checkpoint, model, sidecars))
        pieces = Pieces(whole.tokenizer.backend)
        required = required_tokens(whole, pieces, sidecars)
        if plan.artifact:  # It was trimmed elsewhere, and its tokenizer says what was kept.
            shipped = Tokenizer(FORMATS[plan.job.recipe.format].folder_of(plan.artifact))
            found = shipped.backend.get_vocab().keys() & pieces.ids
            kept = sorted(required | {pieces.ids[text] for text in found})
        else:
            kept = _chosen(plan.job, _size(given), whole, pieces, required)
        write_trimmed(model, pieces, kept, sidecars, folder)


def required_tokens(whole: Side, pieces: Pieces, sidecars: Path) -> set[int]:
    """The ids that the tokenizer cannot work without, and those that a config names."""
    configs = [whole.model.config.to_dict()]
    configs += [read_json(sidecars / name) for name in FILES]
    named = {token for config in configs for token in named_ids(config) if token in pieces.texts}
    return pieces.required() | named | set(whole.tokenizer.prefix)


def _size(given: StageInput) -> int:
    """How many tokens to keep."""
    size = given.plan.job.recipe.kept_tokens
    return size or Balance.read(given.inputs["balance"] / BALANCE).tokens


def _chosen(job: Job, size: int, whole: Side, pieces: Pieces, required: set[int]) -> list[int]:
    """The ids to keep. The task and the evaluation text play no part, since they judge it."""
    own = []
    if job.calibration_file:
        rows = read_rows(job.calibration_file)
        texts = sampled_texts(rows, whole.tokenizer, CHOSEN_FROM // 4, SPAN)
        own.append(_first(texts, CHOSEN_FROM))
    built_in = [built_in_text(language) for language in job.recipe.languages or DEFAULT_LANGUAGES]
    wanted = ranked(whole, pieces, own, built_in)
    return choose(pieces, required, wanted, size, whole.model.config.vocab_size)


def judge_vocabulary(given: StageInput, folder: Path) -> None:
    whole = _side(given.plan.checkpoint)
    trimmed = _side(checkpoint_of(given))
    _check_task_still_fits(given, trimmed.tokenizer)
    check_vocabulary(whole, trimmed, _judged_texts(given)).write(folder / EVIDENCE)


def _side(checkpoint: Checkpoint) -> Side:
    model = load_model(checkpoint)
    with TemporaryDirectory() as scratch:
        return Side(model, write_sidecars(checkpoint, model, Path(scratch) / SIDECARS))


def _check_task_still_fits(given: StageInput, tokenizer: Tokenizer) -> None:
    job = given.plan.job
    if not job.task_file:
        return
    try:
        list(questions(job.task_file, tokenizer, given.plan.context, job.calibration_file))
    except InputError as error:
        raise InputError(f"With the smaller vocabulary, {error}") from None


def _judged_texts(given: StageInput) -> dict[str, list[str]]:
    """Samples of the user's files by their roles, and text in each of their languages."""
    job = given.plan.job
    texts = {}
    for role, file in job.row_files.items():
        rows = read_rows(file) if role == "calibration" else held_out(file, job.calibration_file)
        texts[role] = _first(map(words_of, sampled_rows(rows, MEASURED // 4, SPAN)), MEASURED)
    languages = job.recipe.languages
    if not languages and not texts and not given.plan.artifact:
        languages = DEFAULT_LANGUAGES
    return texts | {language: held_out_text(language) for language in languages}


def words_of(row: Row) -> str:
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
