"""What gives an encoder's outputs, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from edgeproof.records.encoding import Encoding, Text

BATCH = 16
BATCH_CHARACTERS = 8192
"""Of a padded batch. Attention takes memory by the square of a text's length."""


class Runner(Protocol):
    def run(self, texts: Sequence[Text]) -> list[Tensor]:
        """One padded batch. For each text, a vector, logits, or logits for each of its tokens."""


class FileRunner(Runner, Protocol):
    def ids(self, texts: list[str]) -> list[list[int]]:
        """What the model is given for each, special tokens included."""


class Model(Protocol):
    """The original, or a file with its prompts."""

    @property
    def encoding(self) -> Encoding: ...

    def outputs(self, texts: Sequence[Text], prompt_name: str | None = None) -> list[Tensor]:
        """As `Runner.run`, for any number of texts."""


@dataclass(frozen=True)
class Served:
    runner: Runner
    encoding: Encoding

    def outputs(self, texts: Sequence[Text], prompt_name: str | None = None) -> list[Tensor]:
        prompted = [self.encoding.prompted(text, prompt_name) for text in texts]
        found: dict[int, Tensor] = {}
        for batch in batches(prompted):
            found |= zip(batch, self.runner.run([prompted[at] for at in batch]), strict=True)
        return [found[at] for at in range(len(texts))]


def batches(texts: Sequence[Text]) -> list[list[int]]:
    """The texts' indices, with those of like length together, and pairs apart from single ones."""
    sizes = [(isinstance(text, str), len("".join(text))) for text in texts]
    made: list[list[int]] = []
    for at in sorted(range(len(texts)), key=sizes.__getitem__):
        last = made[-1] if made else []
        is_alike = last and sizes[last[0]][0] == sizes[at][0]
        if is_alike and len(last) < BATCH and (len(last) + 1) * sizes[at][1] <= BATCH_CHARACTERS:
            last.append(at)
        else:
            made.append([at])
    return made


def scores(logits: Tensor, encoding: Encoding) -> Tensor:
    """As the original's own library gives them."""
    if encoding.activation == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if encoding.activation == "sigmoid" else logits


def log_probabilities(logits: Tensor, encoding: Encoding) -> Tensor:
    """[..., labels] -> [..., choices, options]. A score of its own is a choice of yes or no."""
    if encoding.activation == "softmax":
        return logits.log_softmax(-1)[..., None, :]
    return torch.stack([logits, torch.zeros_like(logits)], -1).log_softmax(-1)
