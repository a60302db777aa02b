"""A model's matrices as tensors. Each is stored once, for every signature and for a tied table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.formats.litertlm.writing.subgraph import FLOAT, Subgraph, Value
from edgeproof.formats.litertlm.writing.tflite import Model, Shared
from edgeproof.quantize.inventory import Matrix
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.store import Weights

INTEGERS = {4: schema.TensorType.INT4, 8: schema.TensorType.INT8}
LEAST_SCALE = 2.0**-24
"""The smallest number in fp16. XNNPACK refuses a scale of zero."""


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, int]
    type: int
    buffer: int
    row_scales: Shared | None = None
    group: int = 0
    group_scales: int = 0
    """The buffer of the scales, where groups of a row have their own."""


class Matrices:
    def __init__(self, model: Model, weights: Weights) -> None:
        self.model = model
        self.weights = weights
        self._stored: dict[tuple[str, ...], Stored] = {}

    def tensor(self, g: Subgraph, parts: Sequence[Matrix]) -> Value:
        """Matrices of one layout, joined by their rows."""
        key = tuple(part.weight for part in parts)
        if key not in self._stored:
            self._stored[key] = self._store(parts)
        stored = self._stored[key]
        quantization = _group_scales(g, stored) if stored.group else stored.row_scales
        return g.tensor(stored.shape, stored.type, buffer=stored.buffer, quantization=quantization)

    def _store(self, parts: Sequence[Matrix]) -> Stored:
        shape = (sum(part.rows for part in parts), parts[0].width)
        size = sum(part.size for part in parts)
        first = self.weights.matrix(parts[0].name)
        if first is None:
            return Stored(shape, FLOAT, self.model.streamed(4 * size, partial(self._floats, parts)))
        type = INTEGERS[first.bits]
        buffer = self._stream(size * first.bits // 8, parts, _integer_bytes)
        if first.group == shape[1]:
            scales = torch.cat([self._integers(part).scales[:, 0] for part in parts]).float()
            row_scales = self.model.row_scales(scales.clamp(min=LEAST_SCALE**2).numpy())
            return Stored(shape, type, buffer, row_scales)
        group_scales = self._stream(2 * size // first.group, parts, _half_scales)
        return Stored(shape, type, buffer, None, first.group, group_scales)

    def _integers(self, part: Matrix) -> Quantized:
        integers = self.weights.matrix(part.name)
        assert integers
        return integers

    def _stream(
        self, size: int, parts: Sequence[Matrix], convert: Callable[[Quantized], Tensor]
    ) -> int:
        def pieces() -> Iterator[bytes]:
            for part in parts:
                for rows in self._integers(part).parts():
                    yield convert(rows).numpy().tobytes()

        return self.model.streamed(size, pieces)

    def _floats(self, parts: Sequence[Matrix]) -> Iterator[bytes]:
        for part in parts:
            for rows in self.weights.tensor(part.weight).detach().split(ROWS):
                yield rows.float().numpy().tobytes()


def _integer_bytes(rows: Quantized) -> Tensor:
    """In two's complement."""
    return rows.nibbles() ^ 0x88 if rows.bits == 4 else rows.values


def _half_scales(rows: Quantized) -> Tensor:
    """They were fitted in bf16, which is what XNNPACK turns them back into."""
    return rows.scales.float().clamp(min=LEAST_SCALE).half()


def _group_scales(g: Subgraph, stored: Stored) -> Any:
    rows, width = stored.shape
    shape = (rows, width // stored.group)
    scales = g.tensor(shape, schema.TensorType.FLOAT16, buffer=stored.group_scales)
    return schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales.index, zeroPoints=-1, blockSize=stored.group),
    )
