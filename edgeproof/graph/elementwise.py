"""Arithmetic on each element, as nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgeproof.graph import nodes as n
from edgeproof.graph.ledger import Irregular, Ledger, Unsupported

MOST_PIECES = 8
"""A stack of values, such as parallel residual streams, is worked on piece by piece."""
MOST_STEPS = 256


@dataclass(frozen=True)
class Operand:
    data: Tensor
    """[tokens, *shape] of addresses, or [positions, *shape] of numbers."""
    traced: bool

    def piece(self, axis: int, index: int) -> "Operand":
        return Operand(self.data.select(axis, index), self.traced)


Build = Callable[[Ledger, Sequence[Operand]], str]


def record(ledger: Ledger, build: Build, operands: Sequence[Operand], out: Tensor) -> None:
    """Fill `out`, [tokens, *shape], with the result's addresses."""
    try:
        out.copy_(ledger.addresses(build(ledger, operands)).view(out.shape))
    except Irregular:
        size, axis = min((size, axis) for axis, size in enumerate(out.shape) if axis)
        if out.dim() == 2 or size > MOST_PIECES:
            raise
        for index in range(size):
            pieces = [each.piece(axis, index) for each in operands]
            record(ledger, build, pieces, out.select(axis, index))


def unary(node: Any, /, **fields: Any) -> Build:
    return lambda ledger, operands: ledger.emit(node, [ledger.value(operands[0].data)], **fields)


def binary(kind: type[n.Add | n.Mul | n.Div]) -> Build:
    def build(ledger: Ledger, operands: Sequence[Operand]) -> str:
        x, y = operands if operands[0].traced or kind is n.Div else reversed(operands)
        if not x.traced:
            raise Unsupported("divides a constant by a token's values")
        if not y.traced:
            numbers = _unbroadcast(y.data, first=0).double()
            numbers = 1 / numbers if kind is n.Div else numbers
            return _with_constant(ledger, ledger.value(x.data), numbers, kind is n.Add)
        narrow = [_unbroadcast(each.data) for each in (x, y)]
        if x.data.shape not in [each.shape for each in narrow]:
            raise Irregular
        return ledger.emit(kind, [ledger.value(each) for each in narrow], shape=x.data.shape[1:])

    return build


def _with_constant(ledger: Ledger, x: str, numbers: Tensor, added: bool) -> str:
    if not numbers.isfinite().all():
        raise Unsupported("masks a token's values")
    if len(numbers) > 1:
        return _by_position(ledger, x, numbers, added)
    values = numbers.flatten().tolist()
    if values == [0 if added else 1]:
        return x
    if len(values) == 1 and not added:
        return ledger.emit(n.Scale, [x], factor=values[0])
    if len(values) != numbers.shape[-1]:
        values = numbers[0].expand(ledger.shape(x)).flatten().tolist()
        x = ledger.shaped(x, len(values))
    return ledger.emit(n.Affine, [x], **{"shift" if added else "gain": values})


def _by_position(ledger: Ledger, x: str, numbers: Tensor, added: bool) -> str:
    factors, counts = numbers.flatten().unique_consecutive(return_counts=True)
    if added or numbers[0].numel() > 1 or len(factors) > MOST_STEPS:
        raise Unsupported("uses a table computed from positions")
    starts = (counts.cumsum(0) - counts).tolist()
    return ledger.emit(n.ScaleByPosition, [x], starts=starts, factors=factors.tolist())


def _unbroadcast(x: Tensor, first: int = 1) -> Tensor:
    """With a size of 1 for each axis along which nothing changes."""
    for axis in reversed(range(first, x.dim())):
        if x.stride(axis) == 0 or torch.equal(x, x.narrow(axis, 0, 1).expand_as(x)):
            x = x.narrow(axis, 0, 1)
    return x
