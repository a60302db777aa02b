"""The probes as tokens, with what the original makes of them."""

import random
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from edgeproof.checkpoint.lead import Lead, choose_lead, first_scored
from edgeproof.checkpoint.sampling import continue_texts
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks import probes
from edgeproof.checks.decoding import greedy
from edgeproof.checks.original import TransformersRunner, final_states, logits_of
from edgeproof.checks.soundness import loss_warnings, stop_warnings
from edgeproof.process.count import between, counted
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
    starts: dict[str, int]
    """The first position that is scored, in each passage and in `long`. A lead is not."""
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
    warnings: list[str]
    """What is wrong with the original itself."""


class Reference:
    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self.probes = Probes.read(folder / "probes.json")
        self.states = load_file(folder / "states.safetensors")
        self.model = model

    def logits(self, name: str, positions: Sequence[int]) -> Tensor:
        return logits_of(self.model, self.states[name][list(positions)])


def write_reference(
    model: PreTrainedModel, tokenizer: Tokenizer, context: int, window: int | None, folder: Path
) -> None:
    lead = choose_lead(model, tokenizer)
    passages, starts = passages_of(probes.first_round(), tokenizer, lead, context)

    # The lead takes its room from all parts alike.
    start = first_scored(lead.tokens)
    room = context - start
    fact, cue, recalls = _facts(tokenizer, room // 2 - len(tokenizer.prefix))
    early = passages["prose"][: start + room // 3]
    late = early[len(lead.tokens) :]
    opening = lead.tokens + fact
    with between(0, 0.35):
        filler = _filler(model, tokenizer, lead, context - len(opening) - len(late) - len(cue))
    long = opening + filler + late + cue

    def prompt(text: str) -> list[int]:
        return tokenizer.ending(tokenizer.chat([user(text)]), context // 2)

    turns = [tokenizer.ending(turn, context) for turn in _finished_turns(tokenizer)]
    warnings = loss_warnings(lead, model.config.vocab_size)
    warnings += stop_warnings(model, tokenizer, context)
    runner = TransformersRunner(model, context, tokenizer.stop_ids)
    with between(0.35, 0.7):
        answers = [
            Answer(
                question=q,
                prompt=prompt(q),
                tokens=greedy(runner, prompt(q), runner.stop_ids, ANSWER_TOKENS),
            )
            for q in counted(probes.QUESTIONS)
        ]
    Probes(
        context=context,
        window=window,
        stop_ids=tokenizer.stop_ids,
        passages=passages,
        starts=starts | {"long": start},
        long=long,
        early=early,
        late_start=context - len(cue) - len(early),
        recalls=[context - len(cue) + at for at in recalls],
        answers=answers,
        long_prompt=prompt(probes.LONG_QUESTION),
        finished_turns=turns,
        warnings=warnings,
    ).write(folder / "probes.json")
    texts = passages | {"long": long} | {f"turn{index}": turn for index, turn in enumerate(turns)}
    states = {name: final_states(model, tokens) for name, tokens in texts.items()}
    save_file(states, folder / "states.safetensors")


def passages_of(
    written: probes.Round, tokenizer: Tokenizer, lead: Lead, context: int
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Each passage's tokens, and its first scored position. A lead makes none of them shorter."""
    start = first_scored(lead.tokens)
    limit = min(PASSAGE_TOKENS, context - start)
    texts = {name: tokenizer.encode(written[name]) for name in ("prose", "essay", "code")}
    lines = written["languages"].splitlines(keepends=True)
    shares = (tokenizer.encode(line)[: limit // len(lines) - 1] for line in lines)
    texts["languages"] = [token for share in shares for token in share]
    passages = {name: (lead.tokens + text)[: start + limit] for name, text in texts.items()}
    starts = dict.fromkeys(passages, start)

    question, answer = written["chat"].strip().split("\n")
    if lead.in_turn:  # What it predicts in the user's turn is noise too.
        prompt = tokenizer.ending(tokenizer.chat([user(question)]), context // 2)
        starts["chat"] = first_scored(prompt)
        end = min(starts["chat"] + PASSAGE_TOKENS, context)
        passages["chat"] = (prompt + tokenizer.encode(answer))[:end]
    else:
        chat = tokenizer.chat([user(question), assistant(answer)], answer=False)
        starts["chat"] = 0
        passages["chat"] = tokenizer.ending(chat, limit)
    return passages, starts


def _facts(tokenizer: Tokenizer, room: int) -> tuple[list[int], list[int], list[int]]:
    """As many facts as fit twice, the same in another order, and where each of those is cued."""
    lines = []
    for place, word in probes.PASSWORDS.items():
        cue = "\n" + probes.FACT.format(place)
        line = tokenizer.encode(f"{cue} {word}.")
        room -= 2 * len(line)
        if room < 0:
            break
        lines.append((line, len(commonprefix([line, tokenizer.encode(cue)]))))
    stated = [token for line, _ in lines for token in line]
    asked: list[int] = []
    recalls = []
    for line, cued in random.Random(0).sample(lines, len(lines)):
        recalls.append(len(asked) + cued - 1)
        asked += line
    return stated, asked, recalls


def _finished_turns(tokenizer: Tokenizer) -> Iterator[list[int]]:
    for question, answer in probes.SHORT_EXCHANGES if tokenizer.template else ():
        yield tokenizer.encode(tokenizer.render([user(question)]) + answer)


def _filler(model: PreTrainedModel, tokenizer: Tokenizer, lead: Lead, count: int) -> list[int]:
    """The shipped text, then the original's own samples. Repeating text would hide faults."""
    text = probes.passage("filler")
    tokens = tokenizer.encode(text)
    if len(tokens) < count:
        beginnings = (" ".join(sentence.split()[:4]) for sentence in text.split(". "))
        openings = [lead.tokens + tokenizer.encode(each) for each in beginnings]
        length = first_scored(lead.tokens) + SAMPLE_TOKENS
        banned = lead.banned(tokenizer)
        added = tokenizer.backend.get_added_tokens_decoder()
        while len(tokens) < count:
            rows = (count - len(tokens)) // SAMPLE_TOKENS + 1
            prompts = [openings[(len(tokens) + row) % len(openings)] for row in range(rows)]
            sampled = continue_texts(
                model, prompts, length, seed=len(tokens), temperature=1, banned=banned
            )
            written = sampled[:, len(lead.tokens) :].flatten().tolist()
            tokens += [token for token in written if token not in added]
    return tokens[:count]
