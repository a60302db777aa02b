"""Answer a task's rows greedily, in any runtime."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from transformers import PreTrainedModel

from edgeproof.checkpoint.replies import ReplyParser, starts_thought
from edgeproof.checkpoint.stop_strings import stop_strings, until_stop
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.decoding import greedy_tokens
from edgeproof.checks.runner import Runner
from edgeproof.data.questions import Question, as_said
from edgeproof.process.count import counted, reached
from edgeproof.records.base import fingerprint
from edgeproof.records.task import Answered, Answers, Said

BATCH_TOKENS = 4096
STEPS = 64
"""The tokens that are written before answers that have ended are looked for."""


class Reader:
    """Reads one model's tokens as answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.parser = ReplyParser(tokenizer)
        self.stops = stop_strings(tokenizer)

    def room_left(self, asked: Question, tokens: list[int]) -> int:
        """How many tokens may follow these. An answer that starts with a thought gets more."""
        text = self._decoded(tokens)
        if self._has_stop(text):
            return 0
        room = asked.room_to_think if starts_thought(text, asked.rendered) else asked.room
        return room - len(tokens)

    def said(self, asked: Question, tokens: list[int]) -> Said:
        whole = self._decoded(tokens)
        cut_off = self.room_left(asked, tokens) <= 0 and not self._has_stop(whole)
        text = "".join(until_stop([whole], self.stops))
        reply = self.parser.parse(text, asked.rendered, asked.tools)
        return as_said(text, reply).but(cut_off=cut_off)

    def answers(self, questions: Sequence[Question], written: dict[int, list[int]]) -> Answers:
        """`written` has each answer's tokens, by its question's index."""
        rows = (
            Answered(
                index=asked.index,
                line=asked.line,
                prompt=asked.text,
                expected=asked.expected,
                answer=self.said(asked, written[asked.index]),
            )
            for asked in questions
        )
        return Answers(rows=tuple(rows), asked=fingerprint([each.prompt for each in questions]))

    def _decoded(self, tokens: list[int]) -> str:
        """Special tokens stay, since they may mark a thought or a call."""
        return self.tokenizer.decode(tokens, special=True)

    def _has_stop(self, text: str) -> bool:
        return any(stop in text for stop in self.stops)


@dataclass
class Speed:
    tokens: int = 0
    seconds: float = 1e-9

    def add(self, tokens: int, seconds: float) -> None:
        self.tokens += tokens
        self.seconds += seconds

    @property
    def tokens_a_second(self) -> float:
        return self.tokens / self.seconds


def answer(runner: Runner, tokenizer: Tokenizer, questions: Sequence[Question]) -> Answers:
    """The artifact's answers, each ended where its runtime would stop."""
    reader = Reader(tokenizer)
    stops = runner.stop_ids or tokenizer.stop_ids
    prefill = Speed()
    decode = Speed()
    written: dict[int, list[int]] = {}
    for asked in counted(questions):
        tokens: list[int] = []
        room = asked.room
        times = [time.perf_counter()]
        for token in greedy_tokens(runner, asked.prompt, stops):
            tokens.append(token)
            times.append(time.perf_counter())
            if len(tokens) % STEPS == 0 or len(tokens) >= room:
                room = len(tokens) + reader.room_left(asked, tokens)
            if len(tokens) >= room:
                break
        if tokens:
            prefill.add(len(asked.prompt), times[1] - times[0])
            decode.add(len(tokens) - 1, times[-1] - times[1])
        written[asked.index] = tokens
    return reader.answers(questions, written).but(
        prefill_tok_s=prefill.tokens_a_second, decode_tok_s=decode.tokens_a_second
    )


def answer_in_batches(
    model: PreTrainedModel, tokenizer: Tokenizer, questions: Sequence[Question]
) -> Answers:
    """The original's answers. Its time goes on reading fp32 weights, once for a whole batch."""
    reader = Reader(tokenizer)
    written: dict[int, list[int]] = {asked.index: [] for asked in questions}

    def so_far(asked: Question) -> list[int]:
        return asked.prompt + written[asked.index]

    waiting = list(questions)
    while waiting:
        reached(len(questions) - len(waiting), len(questions))
        waiting.sort(key=lambda asked: len(so_far(asked)))
        # Each round reads its texts again, so a long answer takes ever longer rounds.
        steps = max(STEPS, 3 * len(written[waiting[-1].index]))
        size = max(1, BATCH_TOKENS // (len(so_far(waiting[-1])) + steps))
        batch = waiting[-size:]
        del waiting[-size:]
        steps = min(steps, *(reader.room_left(asked, written[asked.index]) for asked in batch))
        continued = _continue(model, [so_far(asked) for asked in batch], steps, tokenizer.stop_ids)
        for asked, tokens in zip(batch, continued, strict=True):
            written[asked.index] += tokens
            if len(tokens) == steps and reader.room_left(asked, written[asked.index]) > 0:
                waiting.append(asked)
    return reader.answers(questions, written)


def _continue(
    model: PreTrainedModel, texts: list[list[int]], steps: int, stops: list[int]
) -> list[list[int]]:
    """The next `steps` tokens of each text, or fewer where a stop token comes."""
    width = max(map(len, texts))
    padded = torch.zeros(len(texts), width, dtype=torch.long)
    mask = torch.zeros_like(padded)
    for row, tokens in enumerate(texts):
        padded[row, -len(tokens) :] = torch.tensor(tokens)
        mask[row, -len(tokens) :] = 1
    generated = model.generate(
        padded,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=steps,
        eos_token_id=stops or None,
        pad_token_id=0,
    )
    rows = generated[:, width:].tolist()
    return [list(takewhile(lambda token: token not in stops, row)) for row in rows]
