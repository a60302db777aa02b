"""The quantiser's integers and scales, as they lie in llama.cpp's block types."""

from collections.abc import Callable

import torch
from torch import Tensor

from edgeproof.formats.gguf import block_types as types
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.scales import range_of, two_levels

Fields = list[Tensor]
"""A block's fields in llama.cpp's order, each uint8, [rows, blocks, bytes]."""


def pack(matrix: Quantized) -> Tensor:
    """The matrix as a file holds it: uint8, [rows, bytes]."""
    fields_of = FIELDS[matrix.layout]
    return torch.cat([torch.cat(fields_of(part), -1).flatten(1) for part in matrix.parts()])


def _q8_0(matrix: Quantized) -> Fields:
    return [_bytes(matrix.scales), matrix.values.unflatten(1, (-1, 32)).view(torch.uint8)]


def _q4_0(matrix: Quantized) -> Fields:
    return [_bytes(matrix.scales), _joined(_codes(matrix, 2, 16) & 15, 4)]


def _q5_0(matrix: Quantized) -> Fields:
    scales, low = _q4_0(matrix)
    return [scales, _joined((_codes(matrix, 4, 8) >> 4).mT, 1), low]


def _q6_k(matrix: Quantized) -> Fields:
    outer, inner = two_levels(matrix.scales, matrix.layout)
    low = _joined(_codes(matrix, 2, 2, 64) & 15, 4).flatten(2)
    high = _joined(_codes(matrix, 2, 4, 32) >> 4, 2).flatten(2)
    return [low, high, inner.view(torch.uint8), _bytes(outer)]


def _q3_k(matrix: Quantized) -> Fields:
    outer, inner = two_levels(matrix.scales, matrix.layout)
    multiples = (inner + 32).view(torch.uint8)
    return [
        _joined(_codes(matrix, 8, 32) >> 2, 1),
        _joined(_codes(matrix, 2, 4, 32) & 3, 2).flatten(2),
        _joined(multiples.unflatten(-1, (2, 8)) & 15, 4),
        _joined(multiples.unflatten(-1, (4, 4)) >> 4, 2),
        _bytes(outer),
    ]


def _q4_k(matrix: Quantized) -> Fields:
    """The first four groups' multiples lie whole in bytes, whose top bits end the last four's."""
    assert matrix.offsets is not None
    scale, scales = two_levels(matrix.scales, matrix.layout)
    depth, depths = two_levels(matrix.offsets.abs(), matrix.layout, least=0)
    first, last = torch.stack([scales, depths], -2).view(torch.uint8).chunk(2, -1)
    return [
        _bytes(scale),
        _bytes(depth),
        (first | last >> 4 << 6).flatten(2),
        _joined(last & 15, 4),
        _joined(_codes(matrix, 4, 2, 32) & 15, 4).flatten(2),
    ]


def _q5_k(matrix: Quantized) -> Fields:
    *scales, low = _q4_k(matrix)
    return [*scales, _joined(_codes(matrix, 8, 32) >> 4, 1), low]


def _iq4_xs(matrix: Quantized) -> Fields:
    outer, inner = two_levels(matrix.scales, matrix.layout)
    multiples = (inner + 32).view(torch.uint8)
    return [
        _bytes(outer),
        _joined((multiples.unflatten(-1, (2, 4)) >> 4).mT, 2),
        _joined((multiples.unflatten(-1, (4, 2)) & 15).mT, 4),
        _joined(_codes(matrix, 8, 2, 16), 4).flatten(2),
    ]


FIELDS: dict[Layout, Callable[[Quantized], Fields]] = {
    types.Q3_K: _q3_k,
    types.IQ4_XS: _iq4_xs,
    types.Q4_0: _q4_0,
    types.IQ4_NL: _q4_0,
    types.Q4_K: _q4_k,
    types.Q5_0: _q5_0,
    types.Q5_K: _q5_k,
    types.Q6_K: _q6_k,
    types.Q8_0: _q8_0,
}


def _codes(matrix: Quantized, *shape: int) -> Tensor:
    """Each integer's place among the layout's: uint8, [rows, blocks, *shape]."""
    layout = matrix.layout
    if layout.codebook:
        codebook = torch.tensor(layout.codebook, dtype=torch.int8)
        places = torch.searchsorted(codebook, matrix.values.contiguous(), out_int32=True)
    else:
        places = matrix.values - range_of(layout)[0]
    return places.to(torch.uint8).reshape(len(places), -1, *shape)


def _bytes(scales: Tensor) -> Tensor:
    """In fp16: [rows, blocks] -> [rows, blocks, 2]."""
    return scales.half().contiguous()[..., None].view(torch.uint8)


def _joined(fields: Tensor, bits: int) -> Tensor:
    """[..., fields, bytes] -> [..., bytes], the first field in the lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (fields << shifts).sum(-2, dtype=torch.uint8)
