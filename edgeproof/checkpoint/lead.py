"""What goes before a text that the original reads or continues: BOS, or the start of its turn.

Some instruction models, as Gemma 4's, predict noise anywhere but in an answer of their own.
Calibration or a comparison on raw text would then be about that noise.
"""

from dataclasses import dataclass
from importlib.resources import files

import torch
from transformers import PreTrainedModel

from edgeproof.checkpoint.tokenizer import Tokenizer, user

REQUEST = "Write a long text, of any kind."
LEAD_TOKENS = 48
TEXT_TOKENS = 80
"""With the lead, these fill the shortest context."""
FAR_BETTER = 1.5
"""In nats a token. Models that know raw text gain under 0.5 in their turn, and Gemma 4 gains 7."""


@dataclass(frozen=True)
class Lead:
    tokens: list[int]
    in_turn: bool
    loss: float
    """The original's on plain prose after these tokens, in nats a token."""
    raw_loss: float
    """The same with nothing but BOS before it."""

    def banned(self, tokenizer: Tokenizer) -> list[int]:
        """The tokens that a sample must not have, since they would take it out of the turn."""
        return tokenizer.stop_ids if self.in_turn else []

    def before(self, tokens: list[int], tokenizer: Tokenizer) -> list[int]:
        """What precedes these tokens, which lack BOS. A rendered chat opens its own turns."""
        if not self.in_turn:
            return self.tokens
        first_of_chat = tokenizer.chat([user(REQUEST)])[len(tokenizer.prefix)]
        return tokenizer.prefix if tokens[:1] == [first_of_chat] else self.tokens


def choose_lead(model: PreTrainedModel, tokenizer: Tokenizer) -> Lead:
    """Measured on a text that is in neither calibration nor the probes."""
    text = (files(__package__) / "lead.txt").read_text(encoding="utf-8")
    tokens = tokenizer.encode(text)[:TEXT_TOKENS]
    raw_loss = _loss(model, tokenizer.prefix, tokens)
    if tokenizer.template:
        turn = tokenizer.ending(tokenizer.chat([user(REQUEST)]), LEAD_TOKENS)
        turn_loss = _loss(model, turn, tokens)
        if raw_loss - turn_loss > FAR_BETTER:
            return Lead(turn, in_turn=True, loss=turn_loss, raw_loss=raw_loss)
    return Lead(tokenizer.prefix, in_turn=False, loss=raw_loss, raw_loss=raw_loss)


def first_scored(lead: list[int]) -> int:
    """The position that predicts a text's first token. Those before it only predict the lead."""
    return max(0, len(lead) - 1)


@torch.inference_mode()
def _loss(model: PreTrainedModel, lead: list[int], tokens: list[int]) -> float:
    """Over all but the first token, which nothing predicts where there is no BOS."""
    logits = model(torch.tensor([lead + tokens])).logits[0, len(lead) : -1]
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])))
