"""Encoders in ExecuTorch, as react-native-executorch and a native app call them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from edgeproof.checkpoint.reader import Reader
from edgeproof.encoders.probes import PAST_LIMIT
from edgeproof.encoders.token_ids import check_ids
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.encoder_interface import EncoderExport, EncoderSubject
from edgeproof.formats.executorch.checking.constants import check_constants
from edgeproof.formats.executorch.encoder.method import EncoderMethod
from edgeproof.formats.executorch.encoder.runner import EncoderPte
from edgeproof.formats.executorch.encoder.schema import SCHEMA, schema
from edgeproof.formats.executorch.encoder.tokenizer import native_ids, write_for_runner
from edgeproof.formats.executorch.writing.assembler import Assembler
from edgeproof.formats.executorch.writing.container import Container, Table
from edgeproof.formats.executorch.writing.lower import write_methods
from edgeproof.records.encoding import RERANKER, TAGGER
from edgeproof.records.evidence import Evidence, Measurement, confirm

MODEL = "model.pte"
IDS = "its own tokenizer gives the source's ids"
DECLARED = f"{SCHEMA} declares every length"


def accept(export: EncoderExport) -> None:
    source = export.program.reader
    with _for_runner(source) as folder:
        (found,) = _check_tokenizer(folder, source).measurements
    if found.status == "failed":
        raise InputError(
            f"ExecuTorch's tokenizer cannot read this model's text: {found.detail}. Use onnx-q8."
        )


def write(export: EncoderExport, folder: Path) -> None:
    program = export.program
    limit = export.encoding.limit
    write_for_runner(program.reader, folder)

    def forward(container: Container) -> Table:
        return EncoderMethod(Assembler("forward", container), export).finish()

    inputs = 3 if program.has_types else 2
    declared = schema(inputs, limit, program.width, export.encoding.kind == TAGGER)
    write_methods(folder / MODEL, forward, {SCHEMA: [declared], "get_max_seq_len": [limit]})


def check_runtime(subject: EncoderSubject) -> Evidence:
    """A bare file is run with the tokenizer that would be shipped with it."""
    folder = subject.file.path.parent
    if (folder / "tokenizer.json").exists():
        return _checked(subject, folder)
    with _for_runner(subject.source) as made:
        return _checked(subject, made)


def _checked(subject: EncoderSubject, folder: Path) -> Evidence:
    runner = EncoderPte(subject.file)
    reference = subject.reference
    evidence = _check_tokenizer(folder, subject.source)
    is_readable = evidence.measurements[0].status == "passed"
    evidence += Evidence(measurements=(_check_schema(runner), check_constants(subject.file.path)))
    if is_readable and reference.source.kind != RERANKER:  # Its tokenizer takes no pairs.
        texts = [str(text) for (text,) in reference.batches(PAST_LIMIT)]
        outputs = [[runner.feed_ids(ids)] for ids in native_ids(folder, subject.source, texts)]
        evidence += reference.judge(outputs, "runtime", PAST_LIMIT, "cut at its end, ")
    return evidence


def _check_tokenizer(folder: Path, source: Reader) -> Evidence:
    try:
        return check_ids(IDS, partial(native_ids, folder, source), source)
    except RunnerError as error:
        return Evidence(
            measurements=(confirm("runtime", IDS, False, f"it does not load ({error})"),)
        )


def _check_schema(runner: EncoderPte) -> Measurement:
    limit = runner.file.encoding.limit
    try:
        (text,) = runner.program.load_method(SCHEMA).execute([])
        most = json.loads(text)["forward"]["inputs"][0]["shape"][1]["range"]["max"]
    except (RuntimeError, LookupError, ValueError, TypeError, AttributeError):
        return confirm("runtime", DECLARED, False, "react-native-executorch finds no range there")
    return confirm("runtime", DECLARED, most == limit, f"it gives {most}, and the limit is {limit}")


@contextmanager
def _for_runner(source: Reader) -> Iterator[Path]:
    with TemporaryDirectory() as name:
        shutil.copytree(source.tokenizer.path.parent, name, dirs_exist_ok=True)
        write_for_runner(source, Path(name))
        yield Path(name)


load = EncoderPte
