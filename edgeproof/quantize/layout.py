"""The number layouts that runtimes take."""

from typing import Literal

from edgeproof.errors import InputError
from edgeproof.records.base import Record

ScaleType = Literal["float32", "bfloat16", "float16"]


class Layout(Record):
    """Symmetric integers with one scale for each group of a row."""

    bits: Literal[4, 8]
    groups: tuple[int, ...] = ()
    """The group sizes that may be used, best first. With none, a group is a whole row."""
    scale_type: ScaleType = "float32"

    def group_for(self, width: int) -> int:
        fitting = [size for size in self.groups or (width,) if width % size == 0]
        if not fitting:
            others = [str(size) for size in (32, 64, 128) if width % size == 0]
            advice = f"Use {' or '.join(others)}." if others else "Use an 8-bit or fp32 recipe."
            raise InputError(
                f"group_size: {self.groups[-1]} does not divide this model's width, "
                f"{width}. {advice}"
            )
        return fitting[0]

    def bits_per_weight(self, width: int) -> float:
        return self.bits + (32 if self.scale_type == "float32" else 16) / self.group_for(width)


class Scheme(Record):
    """What one format can store and compute."""

    low: Layout
    high: Layout | None
    """The 8-bit layout that sensitive layers may take instead."""
    table: Layout | None
    """The layout of the embedding and the head, or None if they stay in floating point."""
    head: Layout | None = None
    """A cheaper layout for the head. A remainder serves its top logits and a tied embedding."""
    int8_activations: bool = False
    float_type: ScaleType = "float32"
    """The type of whatever is not quantised."""
    bytes_per_node: int = 1200
    """Room for the graph itself, and for the padding between its tensors."""
