"""Run a folder as its users will: in batches, in fp16, and in Transformers.js itself."""

from base64 import b64decode
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median

import torch
from torch import Tensor

from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.example import answered_example, unanswered_example
from edgeproof.checks.probes import passage
from edgeproof.checks.prompts import chat_fault, check_ids
from edgeproof.checks.token_ids import CHATS, Chat, Texts, rendered
from edgeproof.errors import RunnerError
from edgeproof.formats.interface import Subject
from edgeproof.formats.onnx.checking import batches
from edgeproof.formats.onnx.checking.buffers import check_buffers
from edgeproof.formats.onnx.checking.headroom import check_headroom
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.javascript import Provider, Report, Request
from edgeproof.formats.onnx.running.programs import missing_runtimes
from edgeproof.formats.onnx.running.runner import OnnxRunner
from edgeproof.records.evidence import Evidence, Measurement, confirm, not_run

TEXT = "Café 42 opens at 7:30, and its 1250 regulars say"
QUESTION = "Name a river in Peru."
SHORT = 24
PADS = 7
HEADROOM_TOKENS = 256
LONGEST_WINDOW = 1024
"""A longer window is not crossed in JavaScript, where that would take minutes."""
PROVIDERS: dict[Provider, tuple[str, str, str]] = {
    "cpu": ("node", "Node", "CPU provider"),
    "wasm": ("browser", "Chromium", "default WASM build"),
    "webgpu": ("browser", "Chromium", "software WebGPU"),
}


@dataclass(frozen=True)
class Expectation:
    """What Transformers.js is asked, and what it should answer."""

    request: Request
    prompts: dict[str, list[int]]
    """The ids of the request's prompts, by their labels. The first is plain text."""
    texts: Texts
    chats: dict[str, Chat]
    logits: dict[str, Tensor]


def check_runtime(subject: Subject) -> Evidence:
    tokenizer = subject.tokenizer
    runner = OnnxRunner(subject.file, subject.context)
    window = getattr(getattr(subject.model, "config", None), "sliding_window", None) or 0
    length = SHORT + (window if window <= LONGEST_WINDOW else 0)
    expected = prepare(runner, tokenizer, min(length, subject.context))
    padding = _check_padding(runner, expected)
    example = answered_example(runner, tokenizer)
    del runner
    texts = [tokenizer.chat([user(passage("prose"))]), tokenizer.opening(passage("code"))]
    most = min(HEADROOM_TOKENS, subject.context)
    headroom = check_headroom(subject.file, [text[:most] for text in texts])
    full = list(islice(cycle(tokenizer.opening(passage("filler"))), subject.context))
    buffers = check_buffers(subject.file, full)
    evidence = Evidence(measurements=(padding, headroom, *buffers), example=example)
    return (
        evidence
        + check_provider(subject, "cpu", expected)
        + check_provider(subject, "wasm", expected)
    )


def prepare(runner: OnnxRunner, tokenizer: Tokenizer, length: int) -> Expectation:
    tokens = tokenizer.opening(passage("filler"))[:length]
    long = batches.single(tokens)
    short = tokens[:SHORT]
    chat = [user(QUESTION)] if tokenizer.template else None
    prompts: list[object] = [TEXT]
    prompt_ids = {"plain text": tokenizer.plain(TEXT)}
    if chat:
        prompts.append(chat)
        prompt_ids["a question in a pipeline"] = tokenizer.chat(chat)
    example = unanswered_example(tokenizer, runner.context)
    if example.tools:
        prompts.append({"messages": example.messages, "tools": example.tools})
        prompt_ids["tools in a pipeline"] = example.ids
    texts = Texts(tokenizer.backend, rendered(tokenizer))
    chats = CHATS if tokenizer.template else {}
    return Expectation(
        request=Request(
            batches=(long, batches.padded(short, PADS)),
            prompts=tuple(prompts),
            texts=tuple(texts.all),
            chats=tuple(each._asdict() for each in chats.values()),
            questions=(chat or QUESTION,) * 3,
            stops=tuple(tokenizer.stop_ids),
            forced_stops=tuple(tokenizer.stop_ids),
        ),
        prompts=prompt_ids,
        texts=texts,
        chats=chats,
        logits={
            "logits": batches.logits_of(runner, long),
            "left-padded row": batches.logits_of(runner, batches.single(short)),
        },
    )


def check_provider(subject: Subject, provider: Provider, expected: Expectation) -> Evidence:
    runtime, program, description = PROVIDERS[provider]
    loads = f"{runtime}: loads and runs"
    missing = missing_runtimes()
    if runtime in missing:
        why = f"{'Node' if 'node' in missing else program} was not found, or did not start"
        return Evidence(measurements=(not_run("runtime", loads, why),))
    try:
        report = javascript.run(subject.file, provider, expected.request, subject.tools)
    except RunnerError as error:
        fault = f"Transformers.js failed in {program}, {description}: {error}"
        return Evidence(measurements=(confirm("runtime", loads, False, fault),))
    where = f"{program} {report.version}, {description}"
    steps = [seconds for each in report.answers for seconds in each.seconds[1:]]
    prefix = "node" if provider == "cpu" else provider
    metrics: dict[str, float | None] = {f"{prefix}_load_s": report.load_seconds}
    if steps:
        metrics[f"{prefix}_decode_tok_s"] = 1 / max(median(steps), 1e-6)
    return Evidence(
        measurements=(
            Measurement(gate="runtime", name=loads, status="passed", detail=where),
            *(
                each.but(name=f"{runtime}: {each.name}")
                for each in _judge(report, expected, subject.tokenizer)
            ),
        ),
        metrics=metrics,
    )


def floats(steps: list[str]) -> Tensor:
    return torch.frombuffer(bytearray(b"".join(map(b64decode, steps))), dtype=torch.float32)


def _check_padding(runner: OnnxRunner, expected: Expectation) -> Measurement:
    name = "left-padded row"
    try:
        return _agreement(name, expected, batches.logits_of(runner, expected.request.batches[1]))
    except RunnerError as error:
        return confirm("runtime", name, False, str(error))


def _agreement(name: str, expected: Expectation, actual: Tensor) -> Measurement:
    logits = expected.logits[name]
    kl = kl_between(logits, actual.view_as(logits))
    return Measurement(gate="runtime", name=f"{name} KL", value=kl, limit="max_runtime_kl")


def _judge(report: Report, expected: Expectation, tokenizer: Tokenizer) -> list[Measurement]:
    found = [
        check_ids("its tokenizer gives the source's ids", expected.texts, report.texts),
        _check_prompts(report, expected, tokenizer),
    ]
    for name, steps in zip(expected.logits, report.logits, strict=True):
        found.append(_agreement(name, expected, floats(steps)))
    answers = [each.answer for each in report.answers]
    ran_on = (
        f"it ran on after {_spelled(report.ignored_stops, tokenizer)}. "
        f"Add {report.ignored_stops} to eos_token_id in generation_config.json"
    )
    same = all(answer == answers[0] for answer in answers)
    varied = f"it gave {[tokenizer.decode(answer, special=True) for answer in answers]}"
    return [
        *found,
        confirm("runtime", "stops", not report.ignored_stops, ran_on),
        confirm("runtime", "same answer three times", same, varied),
    ]


def _check_prompts(report: Report, expected: Expectation, tokenizer: Tokenizer) -> Measurement:
    labels = [*expected.prompts, *expected.chats]
    given = dict(zip(labels, [*report.prompts, *report.chats], strict=True))

    def actual(label: str) -> list[int]:
        ids = given[label]
        if isinstance(ids, str):
            raise RunnerError(ids)
        return ids

    def trained(label: str) -> list[int]:
        return expected.prompts.get(label) or tokenizer.chat(*expected.chats[label])

    fault = chat_fault({label: label for label in labels}, actual, trained, tokenizer.backend)
    bos = tokenizer.bos_id
    if any(
        actual(label).count(bos) != ids.count(bos)
        for label, ids in expected.prompts.items()
        if bos is not None
    ):
        fault += ". Check add_bos_token in tokenizer_config.json, and the template"
    return confirm("runtime", "makes the prompts of training", not fault, fault)


def _spelled(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """As the source's vocabulary, and so the model, reads them."""
    return [tokenizer.backend.id_to_token(each) or f"<id {each}>" for each in ids]
