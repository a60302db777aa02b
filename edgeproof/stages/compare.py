"""Two artifacts side by side, on the same rows."""

from functools import partial
from importlib.resources import files
from pathlib import Path

from edgeproof.checks.function import call_function
from edgeproof.checks.task import Paired
from edgeproof.config.rows import RowFile
from edgeproof.config.scoring import Function
from edgeproof.data.labelled_task import task_examples
from edgeproof.data.task import task_rows
from edgeproof.errors import InputError
from edgeproof.formats.locate import encoding_beside, locate
from edgeproof.process.count import Counted
from edgeproof.records.base import Record
from edgeproof.records.manifest import MANIFEST, read_manifest
from edgeproof.records.task import BuiltInScoring, Pair, Scoring
from edgeproof.stages.answering import AnswerRequest, answers_of
from edgeproof.stages.machine import Progress


class Side(Record):
    path: Path
    metrics: dict[str, float | int | None]


class Comparison(Record):
    first: Side
    second: Side
    rows: int
    scoring: Scoring
    agreement: float
    """The share of rows with the same answer."""
    drop: float | None
    """The first's score less the second's. None where no row has a right answer."""
    drop_error: float | None
    differing: tuple[Pair, ...]


def compare_artifacts(
    paths: tuple[Path, Path],
    task: RowFile | None,
    scoring: BuiltInScoring | Function | None,
    progress: Progress | None,
) -> Comparison:
    located = [locate(path) for path in paths]
    for traits, _ in located:
        traits.check_installed()
    task = task or RowFile(Path(str(files("edgeproof.checks.probes") / "questions.txt")))
    _check_rows(paths, task, scoring)
    if isinstance(scoring, Function):
        call_function(scoring)

    def count(path: Path, name: str, share: float) -> None:
        if progress:
            progress(str(path), name, Counted("task", share))

    answers = [
        answers_of(AnswerRequest(artifact=file, task=task), partial(count, path, traits.name))
        for path, (traits, file) in zip(paths, located, strict=True)
    ]
    paired = Paired.of(answers[0], answers[1], scoring)
    scored = bool(paired.scores)

    def side(which: int) -> Side:
        traits, file = located[which]
        found = answers[which]
        folder = traits.folder_of(file)
        manifest = read_manifest(folder) if (folder / MANIFEST).is_file() else None
        ours = manifest and file.relative_to(folder).as_posix() in manifest.files
        measured = manifest.metrics if manifest and ours else {}
        metrics = {
            "size_mb": traits.model_bytes(file) / 1e6,
            "kl": measured.get("kl"),
            "prefill_tok_s": found.prefill_tok_s,
            "decode_tok_s": found.decode_tok_s,
            "task_score": paired.score(which) if scored else None,
        }
        if found.measure:
            metrics |= {name: measured[name] for name in ("cosine", "label_kl") if name in measured}
            metrics["texts_s"] = found.texts_s
        return Side(path=paths[which], metrics=metrics)

    return Comparison(
        first=side(0),
        second=side(1),
        rows=len(paired.pairs),
        scoring=paired.scoring,
        agreement=paired.agreement,
        drop=paired.drop if scored else None,
        drop_error=paired.error if scored else None,
        differing=tuple(pair for pair in paired.pairs if not pair.same),
    )


def _check_rows(paths: tuple[Path, Path], task: RowFile, scoring: object) -> None:
    first, second = map(encoding_beside, paths)
    kinds = [each.noun if each else "a model that writes text" for each in (first, second)]
    if kinds[0] != kinds[1]:
        raise InputError(f"{paths[0]} is {kinds[0]}, and {paths[1]} is {kinds[1]}.")
    if not first or not second:
        task_rows(task)
        return
    if scoring:
        raise InputError(
            f"scoring: it is for models that write text, and each is {kinds[0]}. Remove it."
        )
    task_examples(task, first)
    task_examples(task, second)
