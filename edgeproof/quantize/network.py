"""What the quantiser needs of a model. Each route supplies it: from a graph, or from modules."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import widened_matmul
from edgeproof.checkpoint.sampling import draw
from edgeproof.checks.divergence import compare, summary
from edgeproof.quantize.awq import Fold
from edgeproof.quantize.goal import Distance
from edgeproof.quantize.inventory import Inventory, Matrix, Unit
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.store import Weights


class Kernels:
    """How a forward pass uses weights. These give the original, and subclasses change them."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def tensor(self, name: str) -> Tensor:
        """A parameter that is used as floats."""
        return self.weights.source(name)

    def lookup(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The tokens' rows, [*tokens.shape, width]."""
        return self.tensor(table.weight)[tokens].float()

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        """The product without its bias: [..., width] -> [..., rows]."""
        return widened_matmul(x, self.tensor(matrix.weight))


class ForwardPass(ABC):
    """One batch on its way through a model. It waits before each unit, until that is quantised."""

    @abstractmethod
    def input_of(self, unit: Unit) -> Tensor:
        """Run up to the unit, and return what it reads, [..., width]. It cannot go back."""

    def residual_of(self, unit: Unit) -> Tensor | None:
        """After `input_of`: what the unit's output is added to, [..., rows], if that is known.

        A unit that `widens` has none.
        """
        return None

    @abstractmethod
    def close(self) -> None:
        """Free the activations that it holds."""


class Network(ABC):
    corrects_drift = True
    """Whether each unit is fitted to make up for the error of those before it."""

    def __init__(self, inventory: Inventory, weights: Weights, scheme: Scheme) -> None:
        self.inventory = inventory
        self.weights = weights
        self.scheme = scheme

    @abstractmethod
    def logits(self, tokens: Tensor, kernels: Kernels) -> Tensor:
        """[batch, tokens] -> [batch, tokens, vocabulary]."""

    @abstractmethod
    def logits_by_row(self, tokens: Tensor, kernels: Kernels) -> Iterator[Tensor]:
        """The same as [tokens, vocabulary] for each row, without holding them all."""

    @abstractmethod
    def start(self, tokens: Tensor, kernels: Kernels) -> ForwardPass:
        """A pass over [batch, tokens] that has not run yet."""

    def drawn_gradient(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """A random `g` for which half of `(g·e)²` is, on average, what an error `e` in them costs.

        It is the gradient of the cross-entropy of tokens that are drawn from the logits.
        """
        drawn = draw(logits.flatten(0, 1), generator)
        gradient = logits.flatten(0, 1).softmax(-1)
        gradient[torch.arange(len(drawn)), drawn] -= 1
        return gradient.view_as(logits)

    def distance(self, tokens: Tensor, first: Kernels, second: Kernels) -> Distance:
        """From the model with the first kernels to that with the second, over all positions."""
        rows = (self.logits_by_row(tokens, first), self.logits_by_row(tokens, second))
        scores = []
        for expected, actual in zip(*rows, strict=True):
            positions = zip(expected.cpu(), actual.cpu(), strict=True)
            scores += [compare(p, q, 0, None) for p, q in positions]
        found = summary(scores)
        return Distance(found["kl"], found["top1"], len(scores))

    def fold_for(self, unit: Unit) -> Fold | None:
        """Where a division of the unit's input can go at no cost, if that is known."""
        return None
