"""Gate 4: llama.cpp makes the right prompts from the file alone."""

from itertools import cycle, islice

import torch

from edgeproof.checkpoint.tokenizer import user
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.formats.gguf.prompts import check_prompts
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.speed import measure
from edgeproof.formats.interface import Subject
from edgeproof.records.evidence import Evidence, Example

NEW_TOKENS = 24


def check_runtime(subject: Subject) -> Evidence:
    source, context = subject.tokenizer, subject.context
    runner = GgufRunner(subject.file, context)
    measurements = check_prompts(runner.llama, source)
    question = source.render([user(probes.QUESTIONS[0])])
    answer = greedy(runner, ids := source.encode(question), runner.stop_ids, NEW_TOKENS)
    del runner
    filler = cycle(source.encode(probes.passage("filler")))
    prompt = [*source.prefix, *islice(filler, min(400, context // 2))]
    return Evidence(
        measurements=measurements,
        metrics=dict(measure(subject.file, context, torch.get_num_threads(), prompt, NEW_TOKENS)),
        example=Example(prompt=question, ids=ids, answer=source.decode(answer), answer_ids=answer),
    )
