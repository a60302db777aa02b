"""The number layouts that runtimes take."""

from collections.abc import Callable
from typing import Literal

from edgeproof.errors import InputError
from edgeproof.graph.nodes import Graph
from edgeproof.records.base import Record

ScaleType = Literal["float32", "bfloat16", "float16"]


class Layout(Record):
    """Symmetric integers with one scale for each group of a row."""

    bits: Literal[4, 5, 6, 8]
    groups: tuple[int, ...] = ()
    """The group sizes that may be used, best first. With none, a group is a whole row."""
    scale_type: ScaleType = "float32"
    signed: bool = False
    """Scales may be negative, so a group's largest weight can take the longer end of the range."""
    block: int | None = None
    """The scales of this many weights are 8-bit multiples of one number of `scale_type`."""

    def fits(self, width: int) -> bool:
        return any(width % (self.block or size) == 0 for size in self._divisors)

    @property
    def _divisors(self) -> tuple[int, ...]:
        """Even a whole row is packed in blocks, below 8 bits."""
        return self.groups or (32 if self.bits < 8 else 1,)

    def group_for(self, width: int) -> int:
        if not self.fits(width):
            if others := [str(each) for each in (32, 64, 128) if width % each == 0]:
                raise InputError(
                    f"group_size: {self._divisors[-1]} does not divide this model's width, "
                    f"{width}. Use {' or '.join(others)}."
                )
            other = "an 8-bit or fp32 recipe" if self.bits < 8 else "an unquantised recipe"
            raise InputError(
                f"{self.bits}-bit weights are stored in blocks, and no size of block divides "
                f"this model's width, {width}. Use {other}."
            )
        return next(size for size in self.groups or (width,) if width % size == 0)

    def bits_per_weight(self, width: int) -> float:
        scale, group = 32 if self.scale_type == "float32" else 16, self.group_for(width)
        return self.bits + (8 / group + scale / self.block if self.block else scale / group)


class Scheme(Record):
    """What one format can store and compute."""

    low: Layout
    between: tuple[Layout, ...] = ()
    """Steps from `low` to `high`, narrowest first. One that does not fit a layer is passed over."""
    high: Layout | None
    """The 8-bit layout that sensitive layers may take instead."""
    for_grids: tuple[Layout, ...] = ()
    """Further layouts, taken only by weights that lie on their grid already."""
    fused: bool = True
    """Layers that read one input must share a layout, since the runtime joins their matrices."""
    table: Layout | None
    """The layout of the embedding and the head, or None if they stay in floating point."""
    smaller_tables: tuple[Layout, ...] = ()
    """What they may take instead, narrowest first, where the bytes do more good elsewhere."""
    lookup: Layout | None = None
    """The layout of further tables of tokens, such as one for each layer. Unset, `table`."""
    head: Layout | None = None
    """A cheaper layout for the head. A remainder serves its top logits and a tied embedding."""
    half_head: bool = False
    """The head stays in fp16, and with it a tied embedding."""
    rotated: bool = False
    """The runtime multiplies each layer's input by a gain and a Hadamard matrix."""
    rotated_head: bool = False
    """It does so for the head, whose input may have outliers that no tied table can absorb."""
    int8_activations: bool = False
    activation_group: int | None = None
    """They are rounded symmetrically in groups of this many. Unset, in one range for a token."""
    half_activations: bool = False
    """The runtime keeps every activation in fp16, so a model that overflows it is refused."""
    float_type: ScaleType = "float32"
    """The type of whatever is not quantised."""
    bytes_per_node: int = 1200
    """Room for the graph itself, and for the padding between its tensors."""
    bytes_per_token: int = 0
    """Room for a tokenizer that the file holds."""
    usual_mb: Callable[[Graph], float] | None = None
    """The size to fill when a recipe sets no limit. Unset, blocks take 5.25 bits a weight."""

    @property
    def ladder(self) -> tuple[Layout, ...]:
        return tuple(dict.fromkeys((self.low, *self.between, self.high or self.low)))
