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
    """Each token's row of a table. A token past the table's `rows` reads row 0."""

    op: Literal["embed"] = "embed"
    weight: str
    rows: int


class EmbedPosition(Base):
    """Learned positions: position p reads row `offset + p`."""

    op: Literal["embed_position"] = "embed_position"
    weight: str
    rows: int
    offset: int
    spread: bool = False
    """For calibration alone: short texts stand at places all over the table."""


class Linear(Base):
    """Its name is the module's name in transformers, with `#2` added for a second use."""

    op: Literal["linear"] = "linear"
    weight: str
    bias: str | None
    transposed: bool = False
    """Whether the checkpoint's files hold it as [inputs, outputs]. The loaded model never does."""


class Norm(Base):
    """RMS norm over the last axis, or layer norm if centred. The gain is `offset + weight`."""

    op: Literal["norm"] = "norm"
    weight: str | None
    """With none, the gain is `offset` alone."""
    bias: str | None
    offset: float
    eps: float
    centred: bool


class Rotation(Record):
    frequencies: tuple[float, ...]
    """One for each pair. The pairs fill the start of a head, and any rest passes unchanged."""
    amplitude: float
    interleaved: bool
    """Whether a pair is two neighbours, rather than one element from each half."""


class Rope(Base):
    op: Literal["rope"] = "rope"
    rotation: int


class Attention(Base):
    """Causal attention of queries, keys and values. A query sees `window` keys, with its own.

    Attentions that read the same keys and values share one cache: see `Graph.cache_owner`.
    """

    op: Literal["attention"] = "attention"
    scale: float
    window: int | None
    cap: float | None

    def reach(self, context: int) -> int:
        """How many positions its cache must hold."""
        return min(self.window or context, context)


class Convolve(Base):
    """Each channel's weighted sum over the last `taps` tokens, with zeros before position 0.

    The weight is [channels, 1, taps], and its last tap is the token's own.
    """

    op: Literal["convolve"] = "convolve"
    weight: str
    bias: str | None
    taps: int


class DeltaRule(Base):
    """The gated delta rule, of queries, keys, values, the log of a decay, and a rate.

    Each value head has a state S, [key size, value size], which is zero before position 0. A token
    does `S *= exp(log decay)`, then `S += k ⊗ (rate · (v − k S))`, and gives `q S`. The last two
    inputs are (value heads,). Neighbouring value heads may share a head of queries and keys.
    """

    op: Literal["delta_rule"] = "delta_rule"


class Activation(Base):
    op: Literal["activation"] = "activation"
    kind: Literal[
        "silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "softplus", "square", "sqrt", "rsqrt"
    ]


class Clamp(Base):
    op: Literal["clamp"] = "clamp"
    low: float | None
    high: float | None


class Add(Base):
    """As in `Mul` and `Div`, the inputs have one rank, and an axis of 1 is broadcast."""

    op: Literal["add"] = "add"


class Mul(Base):
    op: Literal["mul"] = "mul"


class Div(Base):
    op: Literal["div"] = "div"


class Mean(Base):
    """Over the last axis, which stays, with a size of 1."""

    op: Literal["mean"] = "mean"


class Affine(Base):
    """`x * gain + shift`. Each is empty, one number, or as long as the last axis."""

    op: Literal["affine"] = "affine"
    gain: tuple[float, ...] = ()
    shift: tuple[float, ...] = ()


class ScaleByPosition(Base):
    """Each factor holds from its start to the next. The first start is 0."""

    op: Literal["scale_by_position"] = "scale_by_position"
    starts: tuple[int, ...]
    factors: tuple[float, ...]


class Scale(Base):
    op: Literal["scale"] = "scale"
    factor: float


class Reshape(Base):
    op: Literal["reshape"] = "reshape"


class Slice(Base):
    """A part of the last axis."""

    op: Literal["slice"] = "slice"
    start: int


class Concat(Base):
    """Two values, joined along the last axis."""

    op: Literal["concat"] = "concat"


Mixer = Attention | Convolve | DeltaRule
"""The nodes through which a token affects later ones."""
Node = (Embed | EmbedPosition | Linear | Norm | Rope | Mixer | Activation | Clamp) | (
    Add | Mul | Div | Mean | Affine | Scale | ScaleByPosition | Reshape | Slice | Concat
)


class Graph(Record):
    nodes: tuple[Annotated[Node, Field(discriminator="op")], ...]
    """In order of execution: the embedding, any other tables, and so on to the logits."""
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
    def tables(self) -> list[Embed]:
        """The embedding, and any others that tokens are looked up in."""
        return [node for node in self.nodes if isinstance(node, Embed)]

    @property
    def linears(self) -> list[Linear]:
        return [node for node in self.nodes if isinstance(node, Linear)]

    @property
    def head(self) -> Linear:
        return next(node for node in reversed(self.nodes) if isinstance(node, Linear))

    @property
    def attentions(self) -> list[Attention]:
        return [node for node in self.nodes if isinstance(node, Attention)]

    @property
    def mixers(self) -> list[Mixer]:
        return [node for node in self.nodes if isinstance(node, Mixer)]

    def cache_owner(self, node: Attention) -> Attention:
        """The first attention with the same keys, values and window. It alone writes the cache."""
        shared = (node.inputs[1:], node.window)
        return next(each for each in self.attentions if (each.inputs[1:], each.window) == shared)

    @property
    def weight_names(self) -> list[str]:
        named = (getattr(node, key, None) for node in self.nodes for key in ("weight", "bias"))
        return list(dict.fromkeys(filter(None, named)))

    @property
    def tied(self) -> bool:
        return self.head.weight == self.embedding.weight

    @property
    def vocabulary(self) -> int:
        return self.head.shape[0]

    @property
    def tail_start(self) -> int:
        """From this node on, no token affects another: only those wanted need computing."""
        return self.nodes.index(self.mixers[-1]) + 1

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
