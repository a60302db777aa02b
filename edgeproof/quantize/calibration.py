"""The tokens that a model is calibrated on: its own samples, or the user's text."""

import json
import random
from importlib.resources import files
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.sampling import continue_texts
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.data import corpus
from edgeproof.errors import InputError

LENGTH = 128
LEAST_ROWS = 4


def calibration_rows(
    model: Any, tokenizer: Tokenizer, path: Path | None, count: int, seed: int
) -> Tensor:
    """About `count` tokens as [rows, LENGTH], in a seeded random order."""
    rows, shuffle = count // LENGTH, random.Random(seed).shuffle
    if path:
        stream = list(chain.from_iterable(corpus.tokenize(path, tokenizer)))
        step = LENGTH - len(tokenizer.prefix)
        if len(stream) < LEAST_ROWS * step:
            raise InputError(
                f"{path} has {len(stream)} tokens, and calibration needs {LEAST_ROWS * step}. "
                "Add text, or leave `calibration` out to let the model write its own."
            )
        texts = corpus.windows([stream], tokenizer.prefix, LENGTH)
        texts[-1] = tokenizer.prefix + stream[-step:]
        shuffle(texts)
        return torch.tensor(texts[:rows])
    seeds = json.loads((files(__package__) / "seeds.json").read_text(encoding="utf-8"))
    prompts = [tokenizer.plain(text) for text in seeds["text"]]
    if tokenizer.template:
        prompts += [tokenizer.chat([user(text)])[-LENGTH // 2 :] for text in seeds["chat"]]
    shuffle(prompts)
    return continue_texts(model, list(islice(cycle(prompts), rows)), LENGTH, seed)


def split(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that methods are fitted to, and the rows that judge them."""
    held = max(1, len(rows) // 8)
    return rows[held:], rows[:held]
