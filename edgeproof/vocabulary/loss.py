"""What each size of vocabulary would lose on a text, from a few passes of the original.

The tokens that are cut are counted in passages that played no part in choosing them. What one
costs is measured once, by letting the original read such passages as the smaller tokenizer
would split them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from edgeproof.checks.scoring import BLOCK
from edgeproof.checks.trimming import Side, predictions
from edgeproof.process.count import between, reached
from edgeproof.vocabulary.pieces import Pieces

READ = 1024
"""The most tokens of a text that the original reads for each figure."""
ENOUGH_CUT = 48
"""The cost of a cut token is measured at the largest size that cuts this many."""
LEAST_COST = 1.0
"""In nats. Kept tokens gain the probability of the others, which can hide a few cut ones."""
PRIOR_TOKENS = 1000
"""A short text may lack rare tokens by chance, so the original's own probabilities for them
count as much as this many tokens of it."""


@dataclass(frozen=True)
class Losses:
    """Of one text, at each size."""

    nats: Tensor
    """[sizes]: what is added to its negative log-likelihood, for each of the original's tokens."""
    share: Tensor
    """[sizes]: the same as a share of the original's, which `max_vocabulary_loss` limits."""


@dataclass
class Reading:
    """Negative log-likelihoods of the same passages, in nats, and the original's tokens in them."""

    whole_loss: float = 0
    trimmed_loss: float = 0
    tokens: int = 0
    cut_tokens: int = 0


def entry_sizes(pieces: Pieces, required: set[int], wanted: Iterable[int], rows: int) -> Tensor:
    """[ids]: the least size of vocabulary that keeps each token, if they are taken in this order.

    Those that every size keeps have the size that they take together.
    """
    entries = [rows] * max(rows, max(pieces.texts) + 1)
    kept = required | {part for token in required for part in pieces.path(token)}
    size = sum(token < rows for token in kept)
    for token in kept:
        entries[token] = size
    for token in wanted:
        if token in kept:
            continue
        new = pieces.path(token) - kept
        kept |= new
        size += len(new)
        for part in new:
            entries[part] = size
    return torch.tensor(entries)


def kept_at(entries: Tensor, size: int, pieces: Pieces) -> list[int]:
    """The ids that a vocabulary of this size has, in their old order."""
    ids = (entries <= size).nonzero().flatten().tolist()
    return [token for token in ids if token in pieces.texts]


def trimming_losses(
    whole: Side, pieces: Pieces, entries: Tensor, sizes: Sequence[int], texts: Sequence[str]
) -> Losses:
    """The losses on `texts` at each of `sizes`, which ascend. `entries` are `entry_sizes`."""
    encoded = [whole.encode(text) for text in texts]
    tokens = torch.tensor(list(chain.from_iterable(encoded)), dtype=torch.long)
    is_cut = entries > torch.tensor(sizes)[:, None]  # [sizes, ids]
    counts = is_cut[:, tokens].sum(1)
    if not counts[0]:  # Not even the smallest size cuts any.
        return Losses(torch.zeros(len(sizes)), torch.zeros(len(sizes)))
    with between(0, 0.3):
        expected = _mean_probabilities(whole, texts)
    probability = is_cut[:, : len(expected)].float() @ expected
    rates = (counts + PRIOR_TOKENS * probability) / (len(tokens) + PRIOR_TOKENS)

    size = sizes[max(0, int((counts >= ENOUGH_CUT).sum()) - 1)]
    cut = entries > size
    affected = [text for text, ids in zip(texts, encoded, strict=True) if cut[ids].any()]
    with between(0.3, 1):
        reading = read_both_ways(whole, pieces, entries, size, affected)
    added = reading.trimmed_loss - reading.whole_loss
    nats = rates * max(added / max(reading.cut_tokens, 1), LEAST_COST)
    return Losses(nats, nats * reading.tokens / max(reading.whole_loss, 1e-9))


def _mean_probabilities(whole: Side, texts: Sequence[str]) -> Tensor:
    """[rows]: the original's for each token, over the positions of the texts."""
    total = torch.zeros(whole.model.config.vocab_size)
    for logits in predictions(whole, texts, READ):
        total += logits.softmax(-1).sum(0)
    return total / total.sum().clamp(min=1)


def read_both_ways(
    whole: Side, pieces: Pieces, entries: Tensor, size: int, texts: Sequence[str]
) -> Reading:
    """Up to `READ` tokens of the texts, with the whole vocabulary and with one of this size."""
    kept = kept_at(entries, size, pieces)
    cut = entries > size
    smaller = pieces.only(kept)
    lead = whole.lead.tokens or whole.encode("\n")
    room = whole.window - len(lead)
    reading = Reading()
    for text in texts:
        reached(reading.tokens, READ)
        while len(smaller.encode(text, add_special_tokens=False)) > room:
            text = text[: len(text) * 7 // 8]
        before = whole.encode(text)[:room]
        spelled = [kept[token] for token in smaller.encode(text, add_special_tokens=False).ids]
        after = [token for token in spelled if token < whole.readable]
        if before and after:
            reading.whole_loss += _loss(whole, lead, before)
            reading.trimmed_loss += _loss(whole, lead, after, cut)
            reading.cut_tokens += int(cut[before].sum())
            reading.tokens += len(before)
        if reading.tokens >= READ:
            break
    return reading


def _loss(whole: Side, lead: list[int], tokens: list[int], cut: Tensor | None = None) -> float:
    """Their negative log-likelihood, in a model that lacks the `cut` tokens, [ids]."""
    blocks = whole.logits((lead + tokens)[:-1], len(lead) - 1)
    loss = 0.0
    for logits, targets in zip(blocks, torch.tensor(tokens).split(BLOCK), strict=True):
        left = logits if cut is None else logits.masked_fill(cut[: logits.shape[1]], -torch.inf)
        loss += float(torch.nn.functional.cross_entropy(left, targets, reduction="sum"))
    return loss
