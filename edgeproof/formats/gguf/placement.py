"""Find which of a model's matrices the converter made each tensor of a file from.

It splits, stacks and permutes them by rules of each family's own. So rows are found by their
contents, and no rule has to be known.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.quantize.inventory import Matrix, layer_in
from edgeproof.quantize.rounding import Quantized


@dataclass(frozen=True)
class Placement:
    matrix: Matrix
    rows: Tensor
    """For each row of the tensor, the matrix's. One with experts side by side has a row of each."""

    def take(self, integers: Quantized) -> Quantized:
        """The tensor's integers, from the matrix's."""
        count = self.matrix.rows * self.matrix.experts
        return integers.moved(lambda tensor: tensor.reshape(count, -1)).rows(self.rows)


class RowFinder:
    """Give it a file's tensors in order. It places no more of a matrix's rows than that has."""

    def __init__(self, matrices: Iterable[Matrix], source: Callable[[str], Tensor]) -> None:
        self.source = source
        self.rows_left = {matrix: matrix.rows * matrix.experts for matrix in matrices}
        self._indexes: dict[Matrix, dict[int, int]] = {}

    def find(self, name: str, data: NDArray[np.float16]) -> Placement | None:
        """None unless all of the tensor's rows, unchanged, are in one matrix of the same layer."""
        data = data.reshape(-1, data.shape[-1])
        hashes = _hashes(data)
        for matrix, left in self.rows_left.items():
            same_place = matrix.layer == layer_in(name) and matrix.expert_width == data.shape[1]
            if not same_place or left < len(data):
                continue
            index = self._index(matrix)
            if all(each in index for each in hashes):
                self.rows_left[matrix] -= len(data)
                if self.is_placed(matrix):
                    del self._indexes[matrix]
                return Placement(matrix, torch.tensor([index[each] for each in hashes]))
        return None

    def is_placed(self, matrix: Matrix) -> bool:
        """Whether all of its rows have been found."""
        return self.rows_left[matrix] == 0

    def _index(self, matrix: Matrix) -> dict[int, int]:
        """The number of each of its rows, by the hash of the row in fp16."""
        if matrix not in self._indexes:
            rows = self.source(matrix.weight).reshape(-1, matrix.expert_width)
            hashes = [each for part in rows.split(ROWS) for each in _hashes(part.half().numpy())]
            self._indexes[matrix] = {each: row for row, each in enumerate(hashes)}
        return self._indexes[matrix]


def _hashes(rows: NDArray[np.float16]) -> list[int]:
    return [hash(row.tobytes()) for row in rows]
