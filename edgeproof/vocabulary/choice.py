"""Choose the tokens to keep."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import chain

import torch

from edgeproof.checks.token_ids import rendered
from edgeproof.checks.trimming import Side, predictions
from edgeproof.errors import InputError
from edgeproof.process.count import parts
from edgeproof.vocabulary.pieces import Pieces

PREDICTED = 2048
"""The most tokens of each text that the original reads."""
FLAT = 1000
"""Ranks below about this one count alike."""
CEILING = 25
"""Times an even share. A token that is likely in one place then ranks below one that fits many."""


def built_in_text(language: str) -> list[str]:
    """Its passages, which are model-written and in neither the probes nor calibration."""
    return _passages("texts", language)


def held_out_text(language: str) -> list[str]:
    """Other such passages, from which no token is chosen, so that they can judge the choice."""
    return _passages("held_out", language)


def _passages(folder: str, language: str) -> list[str]:
    text = (files(__package__) / folder / f"{language}.txt").read_text(encoding="utf-8")
    return text.strip().split("\n---\n")


def ranked(
    whole: Side, pieces: Pieces, own: Sequence[Sequence[str]], built_in: Sequence[Sequence[str]]
) -> Iterator[int]:
    """The tokens of the chat template, of the user's files, of the built-in text, and the rest."""
    for texts in (rendered(whole.tokenizer).values(), chain(*own), chain(*built_in)):
        counts = Counter(chain.from_iterable(map(whole.tokenizer.encode, texts)))
        yield from (token for token, _ in counts.most_common())
    yield from _likeliest(whole, pieces, [*own, *built_in])


def _likeliest(whole: Side, pieces: Pieces, sources: Sequence[Sequence[str]]) -> list[int]:
    """The tokenizer's order, weighted by the probability that the original gives in the texts.

    That order alone mixes all of its languages, and a short text shows few of one's words.
    """
    rows = whole.model.config.vocab_size
    expected = torch.zeros(rows)
    for texts in parts(sources):
        total = torch.zeros(rows)
        positions = 0
        for logits in predictions(whole, texts, PREDICTED):
            total += logits.softmax(-1).clamp_(max=CEILING / rows).sum(0)
            positions += len(logits)
        expected += total / max(1, positions)
    order = torch.tensor([token for token in pieces.order() if token < rows])
    weights = expected[order] / (FLAT + torch.arange(len(order))).sqrt()
    return order[weights.argsort(descending=True, stable=True)].tolist()


def choose(
    pieces: Pieces, required: set[int], wanted: Iterable[int], size: int, rows: int
) -> list[int]:
    """`size` of the table's `rows` in their old order, and any added tokens that lie past it."""
    kept = required | {part for token in required for part in pieces.path(token)}
    room = size - sum(token < rows for token in kept)
    if room < 0:
        raise InputError(
            f"vocabulary: {size} is too few. This tokenizer's bytes, special and added tokens "
            f"take {size - room}."
        )
    for token in wanted if room else ():
        # A path that no longer fits is passed over, and a shorter one fills the last places.
        if token not in kept and len(new := pieces.path(token) - kept) <= room:
            kept |= new
            room = room - len(new)
            if not room:
                break
    return sorted(kept)
