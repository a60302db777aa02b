"""The tokens that a model is calibrated on: its own samples, or the user's text."""

import json
import random
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, cycle, islice

import torch
from torch import Tensor
from transformers import PreTrainedModel

from edgeproof.checkpoint.lead import choose_lead
from edgeproof.checkpoint.sampling import continue_texts
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.config.rows import RowFile
from edgeproof.data.windows import calibration_windows

LENGTH = 128


@dataclass(frozen=True)
class CalibrationRows:
    training: Tensor
    """[rows, length]: what the methods are fitted to."""
    held_out: Tensor
    """[rows, length]: what judges them."""

    @classmethod
    def split(cls, tokens: Tensor) -> "CalibrationRows":
        """An eighth of the rows are held out."""
        tokens = tokens.to(torch.get_default_device())
        count = max(1, len(tokens) // 8)
        return cls(training=tokens[count:], held_out=tokens[:count])


def calibration_rows(
    model: PreTrainedModel, tokenizer: Tokenizer, file: RowFile | None, count: int, seed: int
) -> Tensor:
    """About `count` tokens as [rows, LENGTH], in a seeded random order."""
    rows = count // LENGTH
    lead = choose_lead(model, tokenizer)
    if file:
        return torch.tensor(calibration_windows(file, tokenizer, rows, LENGTH, seed, lead))
    seeds = json.loads((files(__package__) / "seeds.json").read_text(encoding="utf-8"))
    openings = chain(seeds["text"], *seeds["languages"].values())
    prompts = [(lead.tokens + tokenizer.encode(text))[: LENGTH // 2] for text in openings]
    if tokenizer.template:
        chats = (tokenizer.chat([user(text)]) for text in seeds["chat"])
        prompts += [tokenizer.ending(chat, LENGTH // 2) for chat in chats]
    random.Random(seed).shuffle(prompts)
    prompts = list(islice(cycle(prompts), rows))
    return continue_texts(model, prompts, LENGTH, seed, banned=lead.banned(tokenizer))
