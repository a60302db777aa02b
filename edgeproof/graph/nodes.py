"""The operations that a decoder is made of. A graph names its weights but does not hold them."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from edgeproof.records.base import Record


class Base(Record):
    name: str
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    """The shape for one token: (width,) or (heads, head size)."""


class Embed(Base):
    op: Literal["embed"] = "embed"
    weight: str


class Linear(Base):
    """Its name is the module's name in transformers."""

    op: Literal["linear"] = "linear"
    weight: str
    bias: str | None


class Norm(Base):
    """RMS norm over the last axis, or layer norm if centred. The gain is `offset + weight`."""

    op: Literal["norm"] = "norm"
    weight: str
    bias: str | None
    offset: float
    eps: float
    centred: bool


class Rotation(Record):
    frequencies: tuple[float, ...]
    amplitude: float
    interleaved: bool
    """Whether a pair is two neighbours, rather than one element from each half."""


class Rope(Base):
    op: Literal["rope"] = "rope"
    rotation: int


class Attention(Base):
    """Causal attention of queries, keys and values. A query sees `window` keys, with its own."""

    op: Literal["attention"] = "attention"
    scale: float
    window: int | None
    cap: float | None

    def reach(self, context: int) -> int:
        """How many positions its cache must hold."""
        return min(self.window or context, context)


class Activation(Base):
    op: Literal["activation"] = "activation"
    kind: Literal["silu", "gelu", "gelu_tanh", "tanh"]


class Add(Base):
    op: Literal["add"] = "add"


class Mul(Base):
    op: Literal["mul"] = "mul"


class Scale(Base):
    op: Literal["scale"] = "scale"
    factor: float


class Reshape(Base):
    op: Literal["reshape"] = "reshape"


class Slice(Base):
    """A part of the last axis."""

    op: Literal["slice"] = "slice"
    start: int


Node = Embed | Linear | Norm | Rope | Attention | Activation | Add | Mul | Scale | Reshape | Slice


class Graph(Record):
    nodes: tuple[Annotated[Node, Field(discriminator="op")], ...]
    """In order of execution, from the embedding to the logits."""
    rotations: tuple[Rotation, ...]

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def last_use(self) -> dict[str, int]:
        """For each value, the index of the last node that reads it."""
        uses = {name: index for index, node in enumerate(self.nodes) for name in node.inputs}
        return uses | {self.nodes[-1].name: len(self.nodes)}

    @property
    def embedding(self) -> Embed:
        return next(node for node in self.nodes if isinstance(node, Embed))

    @property
    def linears(self) -> list[Linear]:
        return [node for node in self.nodes if isinstance(node, Linear)]

    @property
    def head(self) -> Linear:
        return self.linears[-1]

    @property
    def attentions(self) -> list[Attention]:
        return [node for node in self.nodes if isinstance(node, Attention)]

    @property
    def tied(self) -> bool:
        return self.head.weight == self.embedding.weight

    @property
    def vocabulary(self) -> int:
        return self.head.shape[0]

    @property
    def tail_start(self) -> int:
        """From this node on, no token affects another: only those wanted need computing."""
        return self.nodes.index(self.attentions[-1]) + 1

    def windows(self, context: int) -> list[int]:
        """The sliding windows that a context goes past, smallest first."""
        return sorted({node.reach(context) for node in self.attentions} - {context})

    def live_at(self, index: int) -> list[str]:
        """The values made before a node and read by it or after it."""
        return [node.name for node in self.nodes[:index] if self.last_use[node.name] >= index]

    def readers(self, name: str) -> list[Node]:
        return [node for node in self.nodes if name in node.inputs]

    def input_shape(self, node: Node, index: int = 0) -> tuple[int, ...]:
        return self.by_name[node.inputs[index]].shape
