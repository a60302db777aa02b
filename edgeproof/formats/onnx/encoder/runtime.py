"""The file in Transformers.js, in Node and in a browser's default WASM build."""

import math
from statistics import median
from typing import Any

import torch
from torch import Tensor

from edgeproof.encoders.probes import ALONE, AT_LIMIT, BATCHED, PAIRS, PAST_LIMIT, SCRIPTS
from edgeproof.errors import RunnerError
from edgeproof.formats.encoder_interface import EncoderSubject
from edgeproof.formats.onnx.running.javascript import Provider, report_of
from edgeproof.formats.onnx.running.programs import missing_runtimes
from edgeproof.records.base import Record
from edgeproof.records.encoding import CLASSIFIER, RERANKER, TAGGER, Encoding, Text
from edgeproof.records.evidence import Evidence, confirm, not_run

PROGRAMS: dict[str, tuple[Provider, str]] = {"node": ("cpu", "node"), "browser": ("wasm", "wasm")}
"""Each one's provider, and what its metrics start with."""
POOLING = {"cls": "cls", "lasttoken": "last_token"}

Output = dict[str, Any]


class Request(Record):
    task: str
    pooling: dict[str, Any]
    batches: list[list[Text]]

    @classmethod
    def of(cls, encoding: Encoding, batches: list[list[Text]]) -> "Request":
        """With the pooling that the original's card would give."""
        mode = POOLING.get(next(iter(encoding.pooling), ""), "mean")
        task = CLASSIFIER if encoding.kind == RERANKER else encoding.kind
        return cls(
            task=task, pooling={"pooling": mode, "normalize": encoding.normalized}, batches=batches
        )


def check_runtime(subject: EncoderSubject) -> Evidence:
    return sum((_in_program(subject, program) for program in PROGRAMS), Evidence())


def _in_program(subject: EncoderSubject, program: str) -> Evidence:
    provider, prefix = PROGRAMS[program]
    loads = f"{program}: loads and runs"
    if program in missing_runtimes():
        return Evidence(
            measurements=(not_run("runtime", loads, "it was not found, or did not start"),)
        )
    reference = subject.reference
    encoding = reference.source
    groups = reference.present(ALONE, BATCHED, SCRIPTS, PAIRS, AT_LIMIT, PAST_LIMIT)
    batches = {group: reference.batches(group) for group in groups}
    request = Request.of(encoding, [batch for group in groups for batch in batches[group]])
    try:
        report = report_of(
            subject.file.path, provider, request, subject.tools, torch.get_num_threads()
        )
    except RunnerError as error:
        return Evidence(measurements=(confirm("runtime", loads, False, str(error)),))

    checks = [confirm("runtime", loads, True, "")]
    if encoding.kind == TAGGER:
        fault = _misnamed([each for batch in report["outputs"] for each in batch], encoding)
        checks.append(confirm("runtime", f"{program}: its pipeline's tags", not fault, fault))
    metrics = {
        f"{prefix}_load_s": report["load_seconds"],
        f"{prefix}_texts_s": 1 / median(report["seconds"][: len(batches[ALONE])]),
    }
    evidence = Evidence(measurements=tuple(checks), metrics=metrics)
    reported = iter(report["outputs"])
    for group in groups:
        outputs = [[as_tensor(each, encoding) for each in next(reported)] for _ in batches[group]]
        evidence += reference.judge(outputs, "runtime", group, f"{program}: ")
    return evidence


def as_tensor(output: Output, encoding: Encoding) -> Tensor:
    """A classifier's scores go back to logits, in the order of the original's names."""
    if "values" in output:
        return _numbers(output["values"])
    by_name = {each["label"]: each["score"] for each in output["labels"]}
    found = _numbers([by_name.get(label, 0) for label in encoding.labels]).double()
    logits = found.logit(1e-7) if encoding.activation == "sigmoid" else found.clamp(min=1e-38).log()
    return logits.float()


def _numbers(values: list[Any]) -> Tensor:
    """JSON has null for NaN."""
    if values and isinstance(values[0], list):
        return torch.stack([_numbers(row) for row in values])
    return torch.tensor([math.nan if value is None else float(value) for value in values])


def _misnamed(outputs: list[Output], encoding: Encoding) -> str:
    """The first tag that is not the original's name for the file's best logit, or "" if none."""
    for output in outputs:
        best = _numbers(output["values"]).argmax(-1)
        for tag in output["tags"]:
            name = encoding.labels[min(int(best[tag["index"]]), len(encoding.labels) - 1)]
            if tag["entity"] != name:
                return f"it calls {tag['word']!r} {tag['entity']}, which the original calls {name}"
    return ""
