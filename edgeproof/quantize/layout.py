"""The number formats that runtimes take."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from edgeproof.errors import InputError
from edgeproof.quantize.inventory import Inventory
from edgeproof.records.base import Record

FloatType = Literal["float32", "bfloat16", "float16"]
FLOAT_BITS: dict[FloatType, int] = {"float32": 32, "bfloat16": 16, "float16": 16}
ROTATION_BLOCK = 64
"""How many inputs a Hadamard matrix mixes."""


class Layout(Record):
    """Integers with one scale for each group of a row. By default, they are symmetric."""

    bits: Literal[3, 4, 5, 6, 8]
    groups: tuple[int, ...] = ()
    """The group sizes that may be used, best first. With none, a group is a whole row."""
    scale_type: FloatType = "float32"
    signed: bool = False
    """Scales may be negative, so a group's largest weight can take the longer end of the range."""
    block: int | None = None
    """The scales of this many weights are multiples of one number of `scale_type`."""
    block_bits: int = 8
    """The bits of each such multiple."""
    offsets: bool = False
    """The integers start at 0, and each group has an offset, which is stored as its scale is."""
    codebook: tuple[int, ...] = ()
    """The only integers, in rising order. The file holds their indices."""

    def fits(self, width: int) -> bool:
        """Whether it can hold rows of this many weights."""
        return any(width % (self.block or size) == 0 for size in self._divisors)

    def check_fits(self, width: int) -> None:
        """Raise an InputError that says what would fit, unless this does."""
        if self.fits(width):
            return
        others = [str(size) for size in (32, 64, 128) if width % size == 0]
        if others:
            raise InputError(
                f"group_size: {self._divisors[-1]} does not divide this model's width, "
                f"{width}. Use {' or '.join(others)}."
            )
        raise InputError(
            f"group_size: {self.bits}-bit weights are stored in blocks, and no size of block "
            f"divides this model's width, {width}. Remove the key, and such layers get more bits."
        )

    def group_for(self, width: int) -> int:
        """How many weights share a scale in a row of this width."""
        self.check_fits(width)
        return next(size for size in self.groups or (width,) if width % size == 0)

    def bits_per_weight(self, width: int) -> float:
        """The bits that a weight takes in a row of this width, with its share of the scales."""
        scale_bits = FLOAT_BITS[self.scale_type]
        group = self.group_for(width)
        if self.block:
            numbers = 2 if self.offsets else 1
            return self.bits + numbers * (self.block_bits / group + scale_bits / self.block)
        return self.bits + scale_bits / group

    @property
    def _divisors(self) -> tuple[int, ...]:
        if self.groups:
            return self.groups
        return (32,) if self.bits < 8 else (1,)  # Below 8 bits, even a whole row is packed.


class Seconds(NamedTuple):
    """For one token, in any unit."""

    prefill: float
    decode: float


class Pace(NamedTuple):
    of_weight: Mapping[Layout, Seconds]
    """What one weight takes in each layout."""
    limit: Seconds
    """What all of them should stay within."""


class Scheme(Record):
    """What one format can store and compute, on one route."""

    blocks: tuple[Layout, ...]
    """The layouts that a block's matrix may take, narrowest first."""
    tables: tuple[Layout, ...] = ()
    """The same for the embedding and the head. With none, they stay in floating point."""
    other_tables: tuple[Layout, ...] = ()
    """Further tables of tokens, such as one for each layer, take the first of these that fits."""
    allocates_other_tables: bool = False
    """They compete for bits instead, as the other matrices do."""
    for_grids: tuple[Layout, ...] = ()
    """Further layouts, taken only by weights that lie on their grid already."""
    fused: bool = True
    """Layers that read one input must share a layout, since the runtime joins their matrices."""
    two_stage_head: Layout | None = None
    """A cheaper layout for the head. A remainder serves its top logits and a tied embedding."""
    half_head: bool = False
    """The head stays in fp16, and with it a tied embedding."""
    head_mend: Literal["fp16", "columns"] | None = None
    """What the runtime allows against outliers in the head's input, short of a rotation."""
    head_columns: tuple[int, ...] = ()
    """The head's inputs that go around its integers, and meet their columns in floating point."""
    rotated: bool = False
    """The runtime multiplies each layer's input by a gain and a Hadamard matrix."""
    rotated_head: bool = False
    """It does so for the head, whose input may have outliers that no tied table can absorb."""
    smoothed: bool = False
    """The runtime multiplies each layer's input by a gain alone, which tames its outliers."""
    int8_activations: bool = False
    one_range: bool = False
    """They are rounded in one range for a whole batch."""
    activation_group: int | None = None
    """They are rounded symmetrically in groups of this many, or of a matrix's `Layout.block`.

    Unset, in one range for a token.
    """
    half_activations: bool = False
    """The runtime keeps every activation in fp16, so a model that overflows it is refused."""
    float_type: FloatType = "float32"
    """The type of whatever is not quantised."""
    unfit_type: FloatType | None = None
    """The type of a matrix whose width no layout fits, if it is not that one."""
    bytes_per_node: int = 1200
    """Room for the graph itself, and for the padding between its tensors."""
    bytes_per_token: int = 0
    """Room for what the file holds for each token beside its weights, such as a tokenizer."""
    side_bytes: int = 0
    """Room for what an app downloads beside the file: its tokenizer, configs and template."""
    default_mb: Callable[[Inventory, bool], float] | None = None
    """The size to fill if a recipe sets no limit, given `half_head`. Unset, 5.25 bits a weight."""
    pace: Callable[[Inventory, bool, float], Pace] | None = None
    """The speed to keep, given `half_head` and the file's MB, where layouts differ in speed."""

    @property
    def plainest(self) -> Layout:
        """The narrowest layout of the blocks that is not only for rows of whole large blocks."""
        return next(layout for layout in self.blocks if not layout.block)

    @property
    def remainder(self) -> Layout | None:
        """The layout of what a two-stage head's first matrix leaves out."""
        return self.two_stage_head.but(groups=()) if self.two_stage_head else None
