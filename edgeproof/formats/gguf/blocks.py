"""The quantiser's integers and scales, as they lie in llama.cpp's block types."""

import torch
from torch import Tensor

from edgeproof.formats.gguf.scheme import Q6_K
from edgeproof.quantize.rounding import Quantized, two_levels


def pack(matrix: Quantized) -> Tensor:
    """The matrix as a file holds it: uint8, [rows, bytes]."""
    return torch.cat([_blocks(part).flatten(1) for part in matrix.parts()])


def _blocks(matrix: Quantized) -> Tensor:
    """Each block's scales and integers in llama.cpp's order, [rows, blocks, bytes]."""
    rows = len(matrix.values)
    if matrix.bits == 8:
        values = matrix.values.reshape(rows, -1, 32).view(torch.uint8)
        return torch.cat([_bytes(matrix.scales), values], -1)
    unsigned = (matrix.values + 2 ** (matrix.bits - 1)).view(torch.uint8)
    if matrix.bits == 6:
        outer, inner = two_levels(matrix.scales, Q6_K)
        low = _joined(unsigned.reshape(rows, -1, 2, 2, 64) & 15, 4).flatten(2)
        high = _joined(unsigned.reshape(rows, -1, 2, 4, 32) >> 4, 2).flatten(2)
        return torch.cat([low, high, inner.view(torch.uint8), _bytes(outer)], -1)
    parts = [_bytes(matrix.scales), _joined(unsigned.reshape(rows, -1, 2, 16) & 15, 4)]
    if matrix.bits == 5:
        parts.insert(1, _joined((unsigned.reshape(rows, -1, 4, 8) >> 4).mT, 1))
    return torch.cat(parts, -1)


def _bytes(scales: Tensor) -> Tensor:
    """In fp16: [rows, blocks] -> [rows, blocks, 2]."""
    return scales.half().contiguous()[..., None].view(torch.uint8)


def _joined(fields: Tensor, bits: int) -> Tensor:
    """[..., fields, bytes] -> [..., bytes], the first field in the lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (fields << shifts).sum(-2, dtype=torch.uint8)
