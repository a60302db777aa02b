"""The file alone gives the right prompts and answers, in the servers that people run."""

from itertools import cycle, islice
from pathlib import Path

import torch
from edgeproof_llama import gguf

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks import probes
from edgeproof.checks.example import answered_example
from edgeproof.data.task import task_rows
from edgeproof.formats.gguf.fp16_range import check_range
from edgeproof.formats.gguf.llama_server import check_llama_server
from edgeproof.formats.gguf.ollama.checks import PROMPTS, check_ollama
from edgeproof.formats.gguf.ollama.frames import Unlearnable
from edgeproof.formats.gguf.ollama.modelfile import go_template
from edgeproof.formats.gguf.prompts import check_prompts
from edgeproof.formats.gguf.requests import requests_for
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.serving import serving_of
from edgeproof.formats.gguf.speed import measure
from edgeproof.formats.gguf.traits import MODELFILE, Gguf
from edgeproof.formats.interface import Subject
from edgeproof.records.evidence import Evidence, not_applicable, not_run

TIMED_TOKENS = 24
ELSEWHERE = "Use llama-server, or Ollama 0.30 or later, which can read the template in the file."


def check_runtime(subject: Subject) -> Evidence:
    source = subject.tokenizer
    context = subject.context
    runner = GgufRunner(subject.file, context)
    evidence = Evidence(
        measurements=(
            *check_prompts(runner.llama, source),
            check_range(subject.model, source, _tensor_types(subject.file)),
        ),
        example=answered_example(runner, source),
    )
    evidence += _in_servers(subject, runner)
    del runner
    filler = cycle(source.encode(probes.passage("filler")))
    prompt = [*source.prefix, *islice(filler, min(400, context // 2))]
    speeds = measure(subject.file, context, torch.get_num_threads(), prompt, TIMED_TOKENS)
    return evidence + Evidence(metrics=dict(speeds))


def _tensor_types(file: Path) -> dict[str, int]:
    shards = (gguf.GGUFReader(each) for each in Gguf().weight_files(file))
    return {tensor.name: tensor.tensor_type for shard in shards for tensor in shard.tensors}


def _in_servers(subject: Subject, runner: GgufRunner) -> Evidence:
    source = subject.tokenizer
    file = subject.file
    path = file.with_name(MODELFILE)
    modelfile = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    serving = serving_of(source).but(ollama=bool(modelfile), ollama_tools=".Tools" in modelfile)
    rows = task_rows(subject.task) if subject.task else []
    requests = requests_for(source, rows, subject.context)
    measurements, served = check_llama_server(file, runner, source, serving, requests)
    warnings = [
        f"Its turns end in the text {stop}, which is not a token, so a GGUF file cannot make a "
        "server stop there. Start llama-server as the card says, and give other apps that stop."
        for stop in serving.stop_strings
    ]
    reason = None if modelfile else _why_no_modelfile(source)
    if modelfile:
        measurements += check_ollama(file, modelfile, runner, source, serving, requests, served)
        if any(each.uses_tools for each in requests) and not serving.ollama_tools:
            warnings.append(
                f"The Modelfile takes no tools: Go's templates cannot restate them. {ELSEWHERE}"
            )
    elif reason:
        measurements.append(not_run("runtime", PROMPTS, reason))
        warnings.append(f"It has no Modelfile, since {reason}. Use llama-server, as the card says.")
    else:
        measurements.append(not_applicable("runtime", PROMPTS, "it has no Modelfile"))
    return Evidence(measurements=tuple(measurements), serving=serving, warnings=tuple(warnings))


def _why_no_modelfile(source: Tokenizer) -> str | None:
    try:
        go_template(source, [])
    except Unlearnable as reason:
        return str(reason)
    return None
