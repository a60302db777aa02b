"""The file behind llama-server's own tokenizer, and in Ollama where that is installed."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from edgeproof.encoders.probes import ALONE, AT_LIMIT, BATCHED, PAST_LIMIT, SCRIPTS
from edgeproof.encoders.reference import Reference
from edgeproof.encoders.token_ids import check_ids
from edgeproof.errors import RunnerError
from edgeproof.formats.encoder_interface import EncoderSubject
from edgeproof.formats.gguf.encoder.runner import EncoderServer, numbers
from edgeproof.formats.gguf.encoder.vocabulary import is_cased_wordpiece
from edgeproof.formats.gguf.loopback import Server
from edgeproof.formats.gguf.ollama.checks import MODEL, TOO_OLD, ollama_with
from edgeproof.formats.gguf.traits import MODELFILE, find_ollama
from edgeproof.records.encoding import EMBEDDER, Text
from edgeproof.records.evidence import (
    Evidence,
    Measurement,
    Serving,
    confirm,
    not_applicable,
    not_run,
)

IDS = "llama-server's tokenizer gives the source's ids"
EMBEDS = "Ollama embeds"

Run = Callable[[Sequence[Text]], list[Tensor]]


def check_runtime(subject: EncoderSubject) -> Evidence:
    return _in_llama_server(subject) + _in_ollama(subject)


def _in_llama_server(subject: EncoderSubject) -> Evidence:
    runner = EncoderServer(subject.file)
    subject.reference.leave_out_misread(runner, subject.source)
    evidence = check_ids(IDS, runner.ids, subject.source)
    return evidence + _too_long(subject.reference, runner.uncut, runner.server)


def _in_ollama(subject: EncoderSubject) -> Evidence:
    reference = subject.reference
    if reference.source.kind != EMBEDDER:
        return _only(not_applicable("runtime", EMBEDS, "it has no endpoint for ranking"))
    if is_cased_wordpiece(subject.source):
        return _only(not_applicable("runtime", EMBEDS, "it would lower this model's text"))
    if not find_ollama():
        return _only(not_run("runtime", EMBEDS, "Ollama is not installed"))
    path = subject.file.path.with_name(MODELFILE)
    modelfile = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    evidence = _only(confirm("runtime", EMBEDS, True, ""))
    try:
        with ollama_with(subject.file.path, modelfile, Serving()) as ollama:
            for group in (ALONE, BATCHED, SCRIPTS, AT_LIMIT):
                embed = partial(_embed, ollama.server, reference.expected(group))
                outputs = [
                    embed(list(map(subject.source.cut, batch)))
                    for batch in reference.batches(group)
                ]
                evidence += reference.judge(outputs, "runtime", group, "Ollama: ")
            embed = partial(_embed, ollama.server, reference.expected(PAST_LIMIT))
            return evidence + _too_long(reference, embed, ollama.server)
    except RunnerError as error:
        if TOO_OLD.search(str(error)):
            return _only(not_run("runtime", EMBEDS, "this machine's Ollama cannot load the family"))
        return _only(confirm("runtime", EMBEDS, False, str(error)))


def _embed(ollama: Server, originals: list[Tensor], texts: Sequence[Text]) -> list[Tensor]:
    """Ollama gives every vector a length of 1. These are given that of the originals instead."""
    length = torch.stack(originals).norm(dim=1).median()
    options = {"num_thread": torch.get_num_threads(), "num_gpu": 0}
    body = {"model": MODEL, "input": list(texts), "options": options}
    return [length * numbers(each) for each in ollama.post("/api/embed", body)["embeddings"]]


def _too_long(reference: Reference, run: Run, server: Server) -> Evidence:
    """A server may refuse a text that is past the limit. If it answers, it must do so rightly."""
    try:
        outputs = list(map(run, reference.batches(PAST_LIMIT)))
    except RunnerError as error:
        name = f"{server.name} refuses a text that is past the limit"
        is_refusal = server.process.alive and any(
            word in str(error) for word in ("too large", "exceed", "larger")
        )
        return _only(confirm("runtime", name, is_refusal, str(error)))
    return reference.judge(outputs, "runtime", PAST_LIMIT, f"{server.name}: ")


def _only(measurement: Measurement) -> Evidence:
    return Evidence(measurements=(measurement,))
