"""The probes as tokens, with what the original makes of them."""

import random
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from edgeproof.checkpoint.sampling import continue_texts
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.checks.original import TransformersRunner, final_states, logits_of
from edgeproof.records.base import Record

PASSAGE_TOKENS = 160
ANSWER_TOKENS = 40
SAMPLE_TOKENS = 128


class Answer(Record):
    question: str
    prompt: list[int]
    tokens: list[int]


class Probes(Record):
    context: int
    window: int | None
    stop_ids: list[int]
    passages: dict[str, list[int]]
    long: list[int]
    """Fills the context: facts, filler, the prose passage, and last the facts again."""
    early: list[int]
    """The part of the prose passage that `long` holds, alone at the start of a context."""
    late_start: int
    """Position p of `early` has the same token as position late_start + p of `long`."""
    recalls: list[int]
    """The positions of `long` at which the next token must be recalled from its start."""
    answers: list[Answer]
    long_prompt: list[int]
    finished_turns: list[list[int]]
    """Conversations that lack only their stop token."""


class Reference:
    def __init__(self, folder: Path, model: Any) -> None:
        self.probes = Probes.read(folder / "probes.json")
        self.states = load_file(folder / "states.safetensors")
        self.model = model

    def logits(self, name: str, positions: Sequence[int]) -> Tensor:
        return logits_of(self.model, self.states[name][list(positions)])


def write_reference(
    model: Any, tokenizer: Tokenizer, context: int, window: int | None, folder: Path
) -> None:
    limit = min(PASSAGE_TOKENS, context)
    question, answer = probes.passage("chat").strip().split("\n")
    passages = {
        name: tokenizer.plain(probes.passage(name))[:limit] for name in ("prose", "essay", "code")
    }
    chat = tokenizer.chat([user(question), assistant(answer)], answer=False)
    passages["chat"] = _ending(tokenizer, chat, limit)
    lines = probes.passage("languages").splitlines(keepends=True)
    shares = (tokenizer.encode(line)[: limit // len(lines) - 1] for line in lines)
    passages["languages"] = tokenizer.prefix + [token for share in shares for token in share]

    fact, cue, recalls = _facts(tokenizer, context // 2)
    early = passages["prose"][: context // 3]
    late = early[len(tokenizer.prefix) :]
    filler = _filler(model, tokenizer, context - len(fact) - len(late) - len(cue))
    long = fact + filler + late + cue

    def prompt(text: str) -> list[int]:
        return _ending(tokenizer, tokenizer.chat([user(text)]), context // 2)

    turns = [_ending(tokenizer, turn, context) for turn in _finished_turns(tokenizer)]
    runner = TransformersRunner(model, context, tokenizer.stop_ids)
    Probes(
        context=context,
        window=window,
        stop_ids=tokenizer.stop_ids,
        passages=passages,
        long=long,
        early=early,
        late_start=context - len(cue) - len(early),
        recalls=[context - len(cue) + at for at in recalls],
        answers=[
            Answer(
                question=q,
                prompt=prompt(q),
                tokens=greedy(runner, prompt(q), runner.stop_ids, ANSWER_TOKENS),
            )
            for q in probes.QUESTIONS
        ],
        long_prompt=prompt(probes.LONG_QUESTION),
        finished_turns=turns,
    ).write(folder / "probes.json")
    texts = passages | {"long": long} | {f"turn{index}": turn for index, turn in enumerate(turns)}
    states = {name: final_states(model, tokens) for name, tokens in texts.items()}
    save_file(states, folder / "states.safetensors")


def _facts(tokenizer: Tokenizer, room: int) -> tuple[list[int], list[int], list[int]]:
    """As many facts as fit twice, the same in another order, and where each of those is cued."""
    lines = []
    for place, word in probes.PASSWORDS.items():
        cue = "\n" + probes.FACT.format(place)
        line = tokenizer.encode(f"{cue} {word}.")
        if (room := room - 2 * len(line)) < len(tokenizer.prefix):
            break
        lines.append((line, len(commonprefix([line, tokenizer.encode(cue)]))))
    stated = tokenizer.prefix + [token for line, _ in lines for token in line]
    asked: list[int] = []
    recalls = []
    for line, cued in random.Random(0).sample(lines, len(lines)):
        recalls.append(len(asked) + cued - 1)
        asked += line
    return stated, asked, recalls


def _ending(tokenizer: Tokenizer, tokens: list[int], limit: int) -> list[int]:
    """A long system prompt gives way to the conversation itself."""
    if len(tokens) <= limit:
        return tokens
    return tokenizer.prefix + tokens[len(tokenizer.prefix) - limit :]


def _finished_turns(tokenizer: Tokenizer) -> Iterator[list[int]]:
    for question, answer in probes.SHORT_EXCHANGES if tokenizer.template else ():
        yield tokenizer.encode(tokenizer.render([user(question)]) + answer)


def _filler(model: Any, tokenizer: Tokenizer, count: int) -> list[int]:
    """The shipped text, then the original's own samples. Repeating text would hide faults."""
    text = probes.passage("filler")
    tokens = tokenizer.encode(text)
    if len(tokens) < count:
        openings = [tokenizer.plain(" ".join(s.split()[:4])) for s in text.split(". ")]
        added = tokenizer.backend.get_added_tokens_decoder()
        while len(tokens) < count:
            rows = (count - len(tokens)) // SAMPLE_TOKENS + 1
            prompts = [openings[(len(tokens) + row) % len(openings)] for row in range(rows)]
            sampled = continue_texts(model, prompts, SAMPLE_TOKENS, len(tokens), temperature=1)
            tokens += [token for token in sampled.flatten().tolist() if token not in added]
    return tokens[:count]
