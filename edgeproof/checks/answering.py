"""Answer a task's rows greedily, in any runtime."""

import time
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import Any

import torch

from edgeproof.checkpoint.stop_strings import stop_strings, until_stop
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.decoding import greedy_tokens
from edgeproof.checks.runner import Runner
from edgeproof.data.task import Question
from edgeproof.process.count import OnCount
from edgeproof.records.base import fingerprint
from edgeproof.records.task import Answered, Answers

BATCH_TOKENS = 4096


def answer(
    runner: Runner, tokenizer: Tokenizer, questions: Sequence[Question], count: OnCount
) -> Answers:
    """It stops where its runtime would."""
    answers, stops = [], runner.stop_ids or tokenizer.stop_ids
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
        answers.append(tokens)
    speeds = {"prefill_tok_s": read / reading, "decode_tok_s": written / writing}
    return _recorded(questions, answers, tokenizer).but(**speeds)


def answer_in_batches(
    model: Any, tokenizer: Tokenizer, questions: Sequence[Question], count: OnCount
) -> Answers:
    """For the original, whose time goes on reading its fp32 weights, once for a whole batch."""
    found: dict[int, list[int]] = {}
    waiting = sorted(questions, key=lambda asked: len(asked.prompt))
    while waiting:
        count(len(found), len(questions))
        longest = waiting.pop()
        room = min(len(waiting), BATCH_TOKENS // (len(longest.prompt) + longest.most) - 1)
        batch = [longest, *(waiting.pop() for _ in range(room))]
        padding = torch.tensor([len(longest.prompt) - len(asked.prompt) for asked in batch])
        written = model.generate(
            torch.tensor([([0] * len(longest.prompt) + q.prompt)[len(q.prompt) :] for q in batch]),
            attention_mask=(torch.arange(len(longest.prompt)) >= padding[:, None]).long(),
            do_sample=False,
            max_new_tokens=max(asked.most for asked in batch),
            eos_token_id=tokenizer.stop_ids or None,
            pad_token_id=0,
        )
        for asked, row in zip(batch, written[:, len(longest.prompt) :].tolist(), strict=True):
            said = takewhile(lambda token: token not in tokenizer.stop_ids, row[: asked.most])
            found[asked.index] = list(said)
    return _recorded(questions, [found[asked.index] for asked in questions], tokenizer)


def _recorded(
    questions: Sequence[Question], answers: list[list[int]], tokenizer: Tokenizer
) -> Answers:
    """Special tokens stay, since they may mark a tool call."""
    stops = stop_strings(tokenizer)
    rows = (
        Answered(
            index=asked.index,
            line=asked.line,
            prompt=asked.text,
            expected=asked.expected,
            answer="".join(until_stop([tokenizer.decode(tokens, special=True)], stops)),
        )
        for asked, tokens in zip(questions, answers, strict=True)
    )
    return Answers(rows=tuple(rows), asked=fingerprint([each.prompt for each in questions]))
