"""The operations that encoders are written in. torch runs them, and each format writes them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from edgeproof.errors import InputError

V = TypeVar("V")
"""A value: [texts, tokens, width], or once it is pooled [texts, 1, width]."""

BLOCKED = -1e30
"""Added to the score of a key that may not be read."""
BEFORE_LAST = "beforelast"
"""A mode of pooling beside sentence-transformers' own."""
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
}
"""By transformers' names."""


@dataclass(frozen=True, eq=False)
class Norm:
    gain: Tensor
    bias: Tensor | None
    eps: float
    centred: bool

    @classmethod
    def of(cls, module: Any) -> "Norm":
        if isinstance(module, nn.LayerNorm):
            return cls(module.weight, module.bias, module.eps, centred=True)
        if type(module).__name__.startswith("Gemma"):
            return cls(1 + module.weight, None, module.eps, centred=False)
        return cls(module.weight, None, module.variance_epsilon, centred=False)


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    """[head size / 2]."""
    factor: float

    @classmethod
    def of(cls, module: Any, layer_type: str) -> "Rope":
        prefix = "" if hasattr(module, "inv_freq") else f"{layer_type}_"
        frequencies = getattr(module, f"{prefix}inv_freq").float()
        return cls(frequencies, float(getattr(module, f"{prefix}attention_scaling")))


@dataclass(frozen=True)
class Reach:
    """How many tokens a query reads behind it and ahead of it. None is all."""

    behind: int | None = None
    ahead: int | None = None


@dataclass(frozen=True, eq=False)
class Relative(Generic[V]):
    """DeBERTa's scores between a token and the distance to another."""

    queries: V
    keys: V
    """[1, buckets, width]."""
    buckets: Tensor
    """[2 × limit - 1], by the key's position less the query's, from its least."""


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    key_heads: int
    size: int
    scale: float
    reach: Reach = Reach()
    rope: Rope | None = None
    norms: tuple[Norm, Norm] | None = None
    """Of each head's query and key."""
    by_distance: Tensor | None = None
    """[2 × limit - 1, heads]: added to the scores, in the order of `Relative.buckets`."""


class Ops(ABC, Generic[V]):
    @abstractmethod
    def tokens(self, table: nn.Embedding) -> V: ...

    @abstractmethod
    def by_position(self, rows: Tensor) -> V: ...

    @abstractmethod
    def by_type(self, rows: Tensor) -> V: ...

    @abstractmethod
    def constant(self, values: Tensor) -> V: ...

    @abstractmethod
    def add(self, x: V, y: V) -> V: ...

    @abstractmethod
    def mul(self, x: V, y: V) -> V: ...

    @abstractmethod
    def project(self, x: V, *layers: nn.Linear) -> list[V]:
        """Layers of the blocks that read one input. They may be quantised."""

    @abstractmethod
    def dense(self, x: V, layer: nn.Linear) -> V:
        """A layer of the head, which computes in floats."""

    @abstractmethod
    def split(self, x: V, sizes: Sequence[int]) -> list[V]: ...

    @abstractmethod
    def norm(self, x: V, norm: Norm) -> V: ...

    @abstractmethod
    def activation(self, x: V, kind: str) -> V:
        """`kind` is one of the values of `ACTIVATIONS`."""

    @abstractmethod
    def attend(
        self, q: V, k: V, v: V, attention: Attention, relative: Relative[V] | None = None
    ) -> V: ...

    @abstractmethod
    def pool(self, x: V, modes: Sequence[str]) -> V:
        """The modes' vectors, side by side."""

    def linear(self, x: V, layer: nn.Linear) -> V:
        return self.project(x, layer)[0]

    def normed(self, x: V, module: nn.Module) -> V:
        return x if isinstance(module, nn.Identity) else self.norm(x, Norm.of(module))

    def activated(self, x: V, name: str) -> V:
        if name == "none":
            return x
        if name not in ACTIVATIONS:
            raise InputError(f"The activation {name} is not one of {', '.join(ACTIVATIONS)}.")
        return self.activation(x, ACTIVATIONS[name])
