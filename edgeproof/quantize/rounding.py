"""Round weights to a layout, with or without a search for the best scales."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.scales import choose_scales, storable, storable_offsets, to_integers


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    """int8, [rows, width]."""
    scales: Tensor
    """In the layout's own type, [rows, groups]. Those of two levels are multiplied out, in fp32."""
    layout: Layout
    offsets: Tensor | None = None
    """Like the scales, if the layout has them. They are added to the scaled values."""

    @classmethod
    def empty(cls, weight: Tensor, layout: Layout) -> "Quantized":
        """Room for `weight`, to fill with `place`. Joining parts would hold a table twice."""
        rows, width = weight.shape
        dtype = torch.float32 if layout.block else getattr(torch, layout.scale_type)
        scales = weight.new_empty(rows, width // layout.group_for(width), dtype=dtype)
        offsets = torch.empty_like(scales) if layout.offsets else None
        return cls(weight.new_empty(rows, width, dtype=torch.int8), scales, layout, offsets)

    @classmethod
    def nearest(
        cls, groups: Tensor, layout: Layout, scales: Tensor, offsets: Tensor | None = None
    ) -> "Quantized":
        """Of weights as [rows, groups, group size]."""
        values = to_integers(groups, scales, layout, offsets)
        return cls(values.flatten(1).to(torch.int8), scales, layout, offsets)

    def tensors(self) -> dict[str, Tensor]:
        """By the names of their fields."""
        offsets = {} if self.offsets is None else {"offsets": self.offsets}
        return {"values": self.values, "scales": self.scales} | offsets

    def place(self, start: int, part: "Quantized") -> None:
        """Copy `part` into the rows from `start` on."""
        for name, tensor in part.tensors().items():
            getattr(self, name)[start : start + len(tensor)] = tensor

    @property
    def bits(self) -> int:
        return self.layout.bits

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        return self.values.shape[1] // self.scales.shape[1]

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Quantized":
        """With the same change to the rows of each of its tensors."""
        moved = {name: move(tensor) for name, tensor in self.tensors().items()}
        return Quantized(layout=self.layout, **moved)

    def rows(self, index: Tensor | slice) -> "Quantized":
        return self.moved(lambda tensor: tensor[index])

    def columns(self, index: Tensor | slice, groups: Tensor | slice) -> "Quantized":
        """These columns, which must be those of these whole groups."""
        offsets = None if self.offsets is None else self.offsets[:, groups]
        values = self.values[:, index].contiguous()
        return Quantized(values, self.scales[:, groups], self.layout, offsets)

    def parts(self) -> list["Quantized"]:
        """Its rows, in parts that are small enough to hold as floats."""
        return [self.rows(slice(at, at + ROWS)) for at in range(0, len(self.values), ROWS)]

    def divided(self, divisor: Tensor) -> "Quantized":
        """With each row divided by its number, [rows], as the file will hold that."""
        scales = storable(self.scales.float() / divisor[:, None], self.layout)
        offsets = self.offsets
        if offsets is not None:
            offsets = storable_offsets(offsets / divisor[:, None], self.layout)
        return Quantized(self.values, scales, self.layout, offsets)

    def dequantize(self) -> Tensor:
        """fp32, in the shape of `values`."""
        groups: Tensor = self.values.unflatten(-1, (self.scales.shape[-1], -1))
        groups = groups.float().mul_(self.scales.float()[..., None])
        if self.offsets is not None:
            groups += self.offsets[..., None]
        return groups.flatten(-2)

    def nibbles(self) -> Tensor:
        """uint8, [rows, width / 2]: two values to a byte, plus 8, the first in the low half."""
        unsigned = (self.values + 8).view(torch.uint8)
        return unsigned[:, 0::2] | unsigned[:, 1::2] << 4


def concatenate(parts: Iterable[Quantized], dim: int = 0) -> Quantized:
    """Matrices of one layout, joined by their rows or, with `dim=1`, by their columns."""
    parts = list(parts)
    names = parts[0].tensors()
    joined = {name: torch.cat([getattr(part, name) for part in parts], dim) for name in names}
    return Quantized(layout=parts[0].layout, **joined)


def rows_at_once(weight: Tensor) -> int:
    """How many rows to round together: what stays in a CPU's cache, or keeps a GPU busy."""
    return max(16, (2**17 if weight.is_cpu else 2**24) // weight.shape[1])


def round_to(weight: Tensor, layout: Layout, importance: Tensor | None = None) -> Quantized:
    """`weight` rounded to nearest. With each column's `importance`, the scales are searched for."""
    group = layout.group_for(weight.shape[1])
    if importance is not None:
        importance = importance.view(-1, group)

    def round_rows(rows: Tensor) -> Quantized:
        groups = rows.float().unflatten(1, (-1, group))
        return Quantized.nearest(groups, layout, *choose_scales(groups, layout, importance))

    matrix = Quantized.empty(weight, layout)
    count = rows_at_once(weight)
    for start in range(0, len(weight), count):
        matrix.place(start, round_rows(weight[start : start + count]))
    return matrix


def round_activations(x: Tensor, group: int | None = None) -> Tensor:
    """What a runtime's dynamic 8-bit quantisation leaves of `x`, by groups or by whole tokens."""
    if group:
        groups: Tensor = x.unflatten(-1, (-1, group))
        step = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-20)
        return (groups / step).round_().mul_(step).flatten(-2)
    low = x.amin(-1, keepdim=True).clamp(max=0)
    high = x.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-20)
    return (x / step).round_().mul_(step)
