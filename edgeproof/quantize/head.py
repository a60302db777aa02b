"""Find outliers in the head's input, and mend them in the way that the format has.

A few huge inputs take the whole range of the 8 bits that a runtime rounds their group to, and
magnify the error of their columns. Dettmers et al., arXiv 2208.07339.
"""

import json
from importlib.resources import files

import torch
from torch import Tensor

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import Recipe
from edgeproof.quantize.goal import Goal
from edgeproof.quantize.inventory import Matrix
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.network import Kernels, Network
from edgeproof.quantize.rounding import round_activations, round_to
from edgeproof.quantize.simulate import multiply
from edgeproof.quantize.size import SizeModel
from edgeproof.quantize.store import Weights

COLUMNS = 8
TOLERATED_KL = 0.02
"""From the head alone. Below it, no mend would be worth its bytes."""
SAMPLE_TOKENS = 256


class RoundedHead(Kernels):
    """The original, but for a head that is rounded, with its input."""

    def __init__(self, weights: Weights, layout: Layout) -> None:
        super().__init__(weights)
        self.layout = layout
        self.energy = torch.zeros(())
        """The sum of squares of each of the head's inputs, [width]."""

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        if not matrix.is_head:
            return super().linear(matrix, x)
        self.energy = self.energy + x.flatten(0, -2).square().sum(0)
        rounded = round_activations(x, self.layout.group_for(matrix.width))
        return multiply(rounded, round_to(self.tensor(matrix.weight), self.layout))


def sample_tokens(tokenizer: Tokenizer, context: int) -> Tensor:
    """Text of many kinds that is in no probe, [1, tokens]. Outliers show on any text."""
    seeds = json.loads((files(__package__) / "seeds.json").read_text(encoding="utf-8"))
    text = "\n".join((*seeds["chat"], *seeds["text"]))
    return torch.tensor([tokenizer.opening(text)[: min(SAMPLE_TOKENS, context)]])


@torch.no_grad()
def mend_head(network: Network, recipe: Recipe, goal: Goal, sample: Tensor) -> str | None:
    """Change `network.scheme` if the head needs it and there is room. Returns what to tell."""
    scheme = network.scheme
    head = network.inventory.head
    layouts = SizeModel(network.inventory, scheme).layouts.get(head.name)
    if not scheme.head_mend or not layouts or not head.observed:
        return None
    rounded = RoundedHead(network.weights, layouts[-1])
    distance = network.distance(sample, Kernels(network.weights), rounded)
    if distance.kl <= TOLERATED_KL:
        return None
    if scheme.head_mend == "columns":
        mended = scheme.but(head_columns=tuple(rounded.energy.topk(COLUMNS).indices.tolist()))
        how = f"{COLUMNS} of its columns stay in floating point"
    elif goal.allowed_share(distance) < 1:  # An fp16 head is large, so it is a last resort.
        mended = scheme.but(half_head=True)
        how = "it stays in fp16"
    else:
        return None
    found = f"The head's input has outliers, which alone add a KL of {distance.kl:.2g} at 8 bits"
    if not _fits(network, mended, recipe):
        return f"{found}. There is no room within max_size to mend that."
    network.scheme = mended
    return f"{found}, so {how}."


def _fits(network: Network, scheme: Scheme, recipe: Recipe) -> bool:
    sizes = SizeModel(network.inventory, scheme)
    return sizes.total_mb(sizes.narrowest) <= sizes.hard_limit(recipe).mb
