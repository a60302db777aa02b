"""Take integers through the converter, which splits, pads and permutes some families' matrices.

It is given each weight's row number and then its column number, and where those end up is where
the integers go.
"""

from typing import Any

import torch
from torch import Tensor

from edgeproof.quantize.inventory import layer_in
from edgeproof.quantize.rounding import Quantized


def reordered(
    converter: Any, name: str, matrix: Quantized, transposed: bool
) -> dict[str, Quantized] | None:
    """The tensors that the converter would make of a matrix, by their names in the file.

    None if it computes on the weights, joins them with others, or wants them in floats.
    """
    layer = layer_in(name)
    height, width = matrix.values.shape

    def converted(numbers: Tensor) -> dict[str, Tensor]:
        numbers = numbers.int().expand(height, width)
        return dict(converter.modify_tensors(numbers.T if transposed else numbers, name, layer))

    rows = converted(torch.arange(height)[:, None])
    columns = converted(torch.arange(width))
    tensors = {}
    for new_name, numbers in rows.items():
        if numbers.dim() != 2 or numbers.is_floating_point():
            return None
        if converter._tensor_requires_f32(new_name, layer, 2):
            return None
        tensor = _gathered(matrix, numbers, columns[new_name])
        if tensor is None:
            return None
        tensors[new_name] = tensor
    return tensors or None


def _gathered(matrix: Quantized, rows: Tensor, columns: Tensor) -> Quantized | None:
    """The matrix's integers at these numbers. None if a row or a group is no longer in a piece."""
    if rows.shape[1] % matrix.group or not torch.equal(rows[:, 0], rows[:, -1]):
        return None
    groups = columns[0].reshape(-1, matrix.group) // matrix.group
    if not (groups == groups[:, :1]).all():
        return None
    if not torch.equal(rows[:, 0], torch.arange(len(matrix.values), dtype=rows.dtype)):
        matrix = matrix.rows(rows[:, 0])
    if torch.equal(columns[0], torch.arange(matrix.values.shape[1], dtype=columns.dtype)):
        return matrix
    return matrix.columns(columns[0], groups[:, 0])
