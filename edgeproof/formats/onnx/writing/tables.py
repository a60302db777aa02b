"""Look up rows of a table. Only those rows are expanded, to fp32 [batch, tokens, width].

GatherBlockQuantized would do this, but the default WASM build lacks it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from edgeproof.formats.onnx.writing import matrix
from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.formats.onnx.writing.matrix import Floats, Packed
from edgeproof.quantize.rounding import Quantized


def in_head(b: Builder, tokens: str, table: list[Packed | Floats]) -> str:
    """From the pieces that a tied head multiplies by, which are runs of rows."""
    ids = b.op("Reshape", tokens, [-1])
    step = table[0].rows
    which = b.op("Div", ids, step)
    within = b.op("Sub", ids, b.op("Mul", which, step))
    # The last piece takes its ids as they are, so that one beyond the vocabulary is an error.
    indices = [within] * (len(table) - 1)
    indices.append(b.op("Max", b.op("Sub", ids, step * (len(table) - 1)), 0))
    packed = [piece for piece in table if isinstance(piece, Packed)]

    def gather(pieces: list[str], axes: list[int]) -> str:
        rows = b.op("Gather", pieces[0], indices[0])
        for at in range(1, len(pieces)):
            later = b.op("Unsqueeze", b.op("GreaterOrEqual", which, at), axes)
            rows = b.op("Where", later, b.op("Gather", pieces[at], indices[at]), rows)
        return b.cast(rows, torch.float32)

    rows = gather([piece.values for piece in table], [1, 2] if packed else [1])
    if packed:
        scales = gather([piece.scales for piece in packed], [1])
        signed = b.op("Sub", rows, torch.tensor(128.0))  # [ids, blocks, block]
        rows = b.op("Mul", signed, b.op("Unsqueeze", scales, [2]))
    return b.op("Reshape", rows, b.op("Concat", b.op("Shape", tokens), [table[0].width], axis=0))


def look_up(b: Builder, ids: str, table: Quantized | Tensor, dtype: torch.dtype) -> str:
    """From a table that nothing multiplies by. Its pieces are runs of columns."""
    if isinstance(table, Tensor):
        pieces = table.split(max(1, matrix.PIECE_WEIGHTS // len(table)), 1)
        rows = b.concat([b.op("Gather", piece.to(dtype), ids) for piece in pieces], 2)
        return b.cast(rows, torch.float32)
    step = max(1, 4 * matrix.PIECE_WEIGHTS // (len(table.values) * table.group))
    groups = table.values.unflatten(1, (-1, table.group)).split(step, 1)

    def gather(pieces: Iterable[Tensor]) -> str:
        return b.cast(b.concat([b.op("Gather", piece, ids) for piece in pieces], 2), torch.float32)

    rows = gather(
        unsigned_bytes(piece, table.bits) for piece in groups
    )  # [batch, tokens, groups, bytes]
    signed = integers_in(b, rows, table.bits)
    scales = b.op("Unsqueeze", gather(table.scales.split(step, 1)), [3])
    return b.op("Reshape", b.op("Mul", signed, scales), [0, 0, table.values.shape[1]])


def integers_in(b: Builder, stored: str, bits: int) -> str:
    """From `unsigned_bytes` that have been cast to floats."""
    if bits == 4:
        high = b.op("Floor", b.op("Mul", stored, torch.tensor(1 / 16)))
        low = b.op("Sub", stored, b.op("Mul", high, torch.tensor(16.0)))
        stored = b.op("Concat", low, high, axis=-1)
    return b.op("Sub", stored, torch.tensor(2.0 ** (bits - 1)))


def unsigned_bytes(groups: Tensor, bits: int) -> Tensor:
    """Unsigned. At 4 bits, a group's first half is in the low halves of its bytes."""
    if bits == 8:
        return groups.view(torch.uint8) ^ 128
    low, high = (groups + 8).view(torch.uint8).chunk(2, -1)
    return low | high << 4
