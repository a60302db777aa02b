"""The gates that hold an encoder's file against its original."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.encoders.outputs import Runner, scores
from edgeproof.encoders.probes import ALONE, APART, AT_LIMIT, BATCHED, PAIRS, PAST_LIMIT, SCRIPTS
from edgeproof.encoders.reference import Reference
from edgeproof.records.encoding import DOCUMENT, EMBEDDER, RERANKER, TAGGER, parts_of
from edgeproof.records.evidence import ON_EVALUATION, Evidence, Measurement, Sample, confirm

SHOWN = (0, 7, 25)
"""The probes whose outputs a report shows."""


def parity(runner: Runner, reference: Reference) -> Evidence:
    batches = reference.batches(ALONE)
    runner.run(batches[0])
    started = time.perf_counter()
    outputs = [runner.run(batch) for batch in batches]
    speed = len(batches) / (time.perf_counter() - started)

    evidence = Evidence(measurements=tuple(_settings(reference)), metrics={"texts_s": speed})
    evidence += reference.judge(outputs, "parity", ALONE)
    if any(each.status == "failed" for each in evidence.measurements):
        return evidence
    for group in reference.present(BATCHED, SCRIPTS, PAIRS, ON_EVALUATION):
        evidence += reference.measure(runner, "parity", group)
    return evidence + Evidence(samples=_samples(reference, [batch[0] for batch in outputs]))


def kept_apart(runner: Runner, reference: Reference) -> Evidence:
    return reference.measure(runner, "parity", APART)


def long_context(runner: Runner, reference: Reference) -> Evidence:
    at_limit = reference.measure(runner, "long-context", AT_LIMIT)
    return at_limit + reference.measure(runner, "long-context", PAST_LIMIT)


def _settings(reference: Reference) -> list[Measurement]:
    """What an app is told of the file must be true of the original."""
    source = reference.source
    shipped = reference.shipped
    if source.labels:
        fault = f"they are {list(shipped.labels)[:12]}, not {list(source.labels)[:12]}"
        return [confirm("parity", "its labels' names", shipped.labels == source.labels, fault)]
    prompts = [(each.prompts, each.default_prompt) for each in (shipped, source)]
    fault = f"they are {shipped.prompts}, not {source.prompts}"
    return [confirm("parity", "its prompts", prompts[0] == prompts[1], fault)]


def _samples(reference: Reference, actual: list[Tensor]) -> tuple[Sample, ...]:
    probes = reference.probes(ALONE)
    return tuple(
        Sample(
            prompt=" → ".join(parts_of(probes[at].text)),
            original=_said(reference, reference.expected(ALONE), at),
            artifact=_said(reference, actual, at),
        )
        for at in SHOWN
    )


def _said(reference: Reference, outputs: list[Tensor], at: int) -> str:
    """A probe's output, in words."""
    encoding = reference.source
    probes = reference.probes(ALONE)
    if encoding.kind == EMBEDDER:
        rows = [
            row for row, each in enumerate(probes) if each.prompt_name == DOCUMENT and row != at
        ]
        cosines = F.cosine_similarity(torch.stack(outputs)[rows], outputs[at][None])
        return f"nearest, at {cosines.max():.2f}: {probes[rows[int(cosines.argmax())]].text}"
    found = scores(outputs[at], encoding)
    if encoding.kind == RERANKER:
        return f"scores {float(found[0]):.3g}"
    if encoding.kind == TAGGER:
        return " ".join(encoding.labels[index] for index in found.argmax(-1))
    return f"{encoding.labels[int(found.argmax())]}, {found.max():.1%}"
