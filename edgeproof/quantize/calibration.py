"""The tokens that a model is calibrated on: its own samples, or the user's text."""

import json
import random
from importlib.resources import files
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch import Tensor

from edgeproof.checkpoint.lead import choose_lead
from edgeproof.checkpoint.sampling import continue_texts
from edgeproof.checkpoint.tokenizer import Tokenizer, user
from edgeproof.config.rows import RowFile
from edgeproof.data.windows import calibration_windows
from edgeproof.graph.nodes import EmbedPosition, Graph

LENGTH = 128


def calibration_rows(
    model: Any, tokenizer: Tokenizer, file: RowFile | None, count: int, seed: int
) -> Tensor:
    """About `count` tokens as [rows, LENGTH], in a seeded random order."""
    rows, shuffle = count // LENGTH, random.Random(seed).shuffle
    lead = choose_lead(model, tokenizer)
    if file:
        return torch.tensor(calibration_windows(file, tokenizer, rows, LENGTH, seed, lead))
    seeds = json.loads((files(__package__) / "seeds.json").read_text(encoding="utf-8"))
    openings = chain(seeds["text"], *seeds["languages"].values())
    prompts = [(lead.tokens + tokenizer.encode(text))[: LENGTH // 2] for text in openings]
    if tokenizer.template:
        chats = (tokenizer.chat([user(text)]) for text in seeds["chat"])
        prompts += [tokenizer.ending(chat, LENGTH // 2) for chat in chats]
    shuffle(prompts)
    prompts = list(islice(cycle(prompts), rows))
    return continue_texts(model, prompts, LENGTH, seed, banned=lead.banned(tokenizer))


def spread_positions(graph: Graph) -> Graph:
    """A fit to the first learned positions alone would move its error to the others."""
    nodes = (
        node.but(spread=True) if isinstance(node, EmbedPosition) else node for node in graph.nodes
    )
    return Graph(nodes=tuple(nodes), rotations=graph.rotations)


def split(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that methods are fitted to, and the rows that judge them."""
    held = max(1, len(rows) // 8)
    return rows[held:], rows[:held]
