"""Answer a task's rows greedily, in any runtime."""

import time
from collections.abc import Sequence
from itertools import islice

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.decoding import greedy_tokens
from edgeproof.checks.runner import Runner
from edgeproof.data.task import Question
from edgeproof.process.count import OnCount
from edgeproof.records.base import fingerprint
from edgeproof.records.task import Answered, Answers


def answer(
    runner: Runner,
    tokenizer: Tokenizer,
    questions: Sequence[Question],
    count: OnCount,
) -> Answers:
    """It stops where its runtime would. Special tokens stay, since they may mark a tool call."""
    rows, stops = [], runner.stop_ids or tokenizer.stop_ids
    read, reading, written, writing = 0, 1e-9, 0, 1e-9
    for done, asked in enumerate(questions):
        count(done, len(questions))
        started, tokens, times = time.perf_counter(), [], []
        for token in islice(greedy_tokens(runner, asked.prompt, stops), asked.most):
            tokens.append(token)
            times.append(time.perf_counter())
        if times:
            read, reading = read + len(asked.prompt), reading + times[0] - started
            written, writing = written + len(times) - 1, writing + times[-1] - times[0]
        rows.append(
            Answered(
                index=asked.index,
                line=asked.line,
                prompt=asked.text,
                expected=asked.expected,
                answer=tokenizer.decode(tokens, special=True),
            )
        )
    return Answers(
        rows=tuple(rows),
        asked=fingerprint([each.prompt for each in questions]),
        prefill_tok_s=read / reading,
        decode_tok_s=written / writing,
    )
