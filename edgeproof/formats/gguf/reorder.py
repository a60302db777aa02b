"""Take integers through the converter, which splits, pads and permutes some families' matrices.

It is given each weight's row number and then its column number, and where those end up is where
the integers go.
"""

from typing import Any

import torch
from torch import Tensor

from edgeproof.quantize.rounding import Quantized


def carried(
    converter: Any, name: str, matrix: Quantized, transposed: bool
) -> dict[str, Quantized] | None:
    """By their names in the file. None if it computes on them, joins them, or wants floats."""
    layer = next((int(part) for part in name.split(".") if part.isdecimal()), None)
    height, width = matrix.values.shape

    def moved(numbers: Tensor) -> dict[str, Tensor]:
        numbers = numbers.int().expand(height, width)
        return dict(converter.modify_tensors(numbers.T if transposed else numbers, name, layer))

    rows, columns = moved(torch.arange(height)[:, None]), moved(torch.arange(width))
    if not rows or any(each.dim() != 2 or each.is_floating_point() for each in rows.values()):
        return None
    if any(converter._tensor_requires_f32(new_name, layer, 2) for new_name in rows):
        return None
    found = {new: _taken(matrix, rows[new], columns[new]) for new in rows}
    parts = {new: part for new, part in found.items() if part}
    return parts if len(parts) == len(rows) else None


def _taken(matrix: Quantized, rows: Tensor, columns: Tensor) -> Quantized | None:
    """None unless each row, and each group in it, is still in one piece."""
    if rows.shape[1] % matrix.group or not torch.equal(rows[:, 0], rows[:, -1]):
        return None
    groups = columns[0].reshape(-1, matrix.group) // matrix.group
    if not (groups == groups[:, :1]).all():
        return None
    if not torch.equal(rows[:, 0], torch.arange(len(matrix.values), dtype=rows.dtype)):
        matrix = matrix.rows(rows[:, 0])
    if torch.equal(columns[0], torch.arange(matrix.values.shape[1], dtype=columns.dtype)):
        return matrix
    return Quantized(matrix.values[:, columns[0]], matrix.scales[:, groups[:, 0]], matrix.bits)
