"""What a smaller vocabulary costs on some text: the trimmed model against the whole original.

Their tokens differ, so KL cannot compare them. The loss of the same text can.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from edgeproof.checkpoint.lead import Lead, choose_lead, first_scored
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.original import final_states, logits_of
from edgeproof.checks.scoring import BLOCK
from edgeproof.process.count import reached

WINDOW = 256
TOKENS = 2048
"""The most that the original reads of each kind of text."""


@dataclass(frozen=True)
class Side:
    model: PreTrainedModel
    tokenizer: Tokenizer

    @cached_property
    def lead(self) -> Lead:
        return choose_lead(self.model, self.tokenizer)

    @cached_property
    def readable(self) -> int:
        """The rows of its shortest table. Gemma 3n's per-layer one ends before its image tokens."""
        sizes = self.model.config.to_dict().items()
        return min(n for key, n in sizes if "vocab_size" in key and type(n) is int and n)

    @property
    def window(self) -> int:
        return min(WINDOW, getattr(self.model.config, "max_position_embeddings", None) or WINDOW)

    def encode(self, text: str) -> list[int]:
        return [token for token in self.tokenizer.encode(text) if token < self.readable]

    def logits(self, tokens: list[int], start: int) -> Iterator[Tensor]:
        """From position `start` on, in blocks: [positions, rows]."""
        for states in final_states(self.model, tokens)[start:].split(BLOCK):
            yield logits_of(self.model, states)


def predictions(side: Side, texts: Sequence[str], tokens: int) -> Iterator[Tensor]:
    """Logits at the first positions of each text, up to `tokens` in all: [positions, rows]."""
    left = tokens
    for text in texts:
        reached(tokens - left, tokens)
        own = side.tokenizer.opening(text)[len(side.tokenizer.prefix) :]
        lead = side.lead.before(own, side.tokenizer)
        start = first_scored(lead)
        fed = [token for token in lead + own if token < side.readable]
        fed = fed[: min(side.window, start + left)]
        if len(fed) > start:
            left -= len(fed) - start
            yield from side.logits(fed, start)
        if not left:
            return


@dataclass(frozen=True)
class Cost:
    loss: float
    """How much more the text's negative log-likelihood is, as a share of the original's."""
    cut_probability: float
    """The original's mean probability for the tokens that were cut."""
    length_ratio: float


def cost_of(whole: Side, trimmed: Side, kept: Tensor, texts: Sequence[str]) -> Cost | None:
    """On the start of each text, up to `TOKENS`. None if they hold no token.

    `kept` has the original's id of each row of the trimmed table: [rows].
    """
    # With no BOS, a line's end comes first, so that both models predict every character.
    lead = whole.tokenizer.decode(whole.lead.tokens, special=True)
    whole_lead = whole.encode(lead) or whole.encode("\n")
    trimmed_lead = trimmed.encode(lead) or trimmed.encode("\n")
    room = whole.window - max(len(whole_lead), len(trimmed_lead))
    whole_loss = 0.0
    trimmed_loss = 0.0
    kept_probability = 0.0
    positions = 0
    for text in texts:
        reached(positions, TOKENS)
        start = _start_of(text, min(room, TOKENS - positions), room, whole, trimmed)
        tokens = whole.encode(start)
        if not tokens:
            continue
        for log_probabilities, targets in _predicted(whole, whole_lead, tokens):
            whole_loss -= float(log_probabilities.gather(1, targets).sum())
            kept_probability += float(log_probabilities[:, kept].exp().sum())
        for log_probabilities, targets in _predicted(trimmed, trimmed_lead, trimmed.encode(start)):
            trimmed_loss -= float(log_probabilities.gather(1, targets).sum())
        positions += len(tokens)
        if positions >= TOKENS:
            break
    if not positions:
        return None
    return Cost(
        loss=trimmed_loss / whole_loss - 1 if whole_loss else math.nan,
        cut_probability=max(0, 1 - kept_probability / positions),
        length_ratio=_length(trimmed, texts) / _length(whole, texts),
    )


def _start_of(text: str, wanted: int, room: int, whole: Side, trimmed: Side) -> str:
    """As much as takes `wanted` of the original's tokens, and fits the `room` in the other's."""
    while len(whole.encode(text)) > wanted or len(trimmed.encode(text)) > room:
        text = text[: len(text) * 7 // 8]
    return text


def _predicted(side: Side, lead: list[int], tokens: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of log-probabilities, [positions, rows], with the tokens that came, [positions, 1]."""
    blocks = side.logits((lead + tokens)[:-1], len(lead) - 1)
    targets = torch.tensor(tokens)[:, None].split(BLOCK)
    for logits, following in zip(blocks, targets, strict=True):
        yield logits.log_softmax(-1), following


def _length(side: Side, texts: Sequence[str]) -> int:
    return sum(len(side.tokenizer.encode(text)) for text in texts)
