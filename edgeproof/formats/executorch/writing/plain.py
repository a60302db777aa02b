"""The nodes that need no position and no state, in XNNPACK's operations."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.graph import nodes as n
from edgeproof.quantize.rotation import hadamard

UNARY = {
    "gelu": "Gelu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "square": "Square",
    "sqrt": "SquareRoot",
    "rsqrt": "ReciprocalSquareRoot",
}
BINARY = {"add": "Add", "mul": "Multiply", "div": "Div"}
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def plain(x: Subgraph, node: n.Node, inputs: Sequence[int]) -> int:
    a = inputs[0]
    match node:
        case n.Activation():
            return activated(x, node.kind, a)
        case n.Add() | n.Mul() | n.Div():
            return x.binary(BINARY[node.op], *inputs)
        case n.Clamp():
            return clamped(x, a, node.low, node.high)
        case n.Mean():
            return _mean(x, a)
        case n.Affine():
            y = x.mul(a, x.constant(torch.tensor(node.gain or (1.0,))))
            return x.add(y, x.constant(torch.tensor(node.shift))) if node.shift else y
        case n.Scale():
            return x.mul(a, x.constant(node.factor))
        case n.Reshape():
            return x.reshape(a, (*x.shape(a)[:2], *node.shape))
        case n.Slice():
            return x.slice(a, node.start, node.shape[-1])
        case n.Concat():
            return x.concat(*inputs)
    raise ValueError(f"{node.name} does not run in XNNPACK")


class Norm(Protocol):
    @property
    def eps(self) -> float: ...

    @property
    def centred(self) -> bool: ...


def normalized(x: Subgraph, node: Norm, a: int, gain: Tensor | float) -> int:
    if node.centred:
        a = x.sub(a, _mean(x, a))
    variance = _mean(x, x.unary("Square", a), torch.tensor([node.eps]))
    factor = x.unary("ReciprocalSquareRoot", variance)
    if isinstance(gain, Tensor):
        return x.mul(x.mul(a, factor), x.constant(gain))
    return x.mul(a, factor if gain == 1 else x.mul(factor, x.constant(gain)))


def rotated(x: Subgraph, a: int) -> int:
    """By the quantiser's Hadamard matrix, which is its own inverse."""
    batch, tokens, width = shape = x.shape(a)
    matrix = hadamard(width)
    blocks = x.reshape(a, (batch, tokens, width // len(matrix), len(matrix)))
    return x.reshape(x.linear(blocks, matrix), shape)


def as_quantized(x: Subgraph, a: int, gain: Tensor | None) -> int:
    """An input in the basis that its layers' integers are in."""
    return a if gain is None else rotated(x, x.mul(a, x.constant(gain)))


def clamped(x: Subgraph, a: int, low: float | None, high: float | None) -> int:
    for kind, bound in (("Maximum", low), ("Minimum", high)):
        if bound is not None:
            a = x.binary(kind, a, x.constant(bound))
    return a


def _mean(x: Subgraph, a: int, plus: Tensor | None = None) -> int:
    """The delegate has no mean over one axis, but a linear layer of one row is just that."""
    size = x.shape(a)[-1]
    return x.linear(a, torch.full((1, size), 1 / size), plus)


def activated(x: Subgraph, kind: str, a: int) -> int:
    match kind:
        case "relu":
            return clamped(x, a, 0, None)
        case "silu":
            return x.mul(a, x.unary("Sigmoid", a))
        case "gelu_tanh":
            # Spelled out: ExecuTorch 1.4, which optimum-executorch pins, lacks ApproxGelu.
            cubic = x.mul(x.unary("Square", a), x.constant(GELU_SLOPE * 0.044715))
            return x.mul(a, x.unary("Sigmoid", x.mul(a, x.add(cubic, x.constant(GELU_SLOPE)))))
        case "softplus":
            small = x.unary("Exp", x.unary("Negate", x.unary("Abs", a)))
            return x.add(clamped(x, a, 0, None), x.unary("Log", x.add(small, x.constant(1.0))))
    return x.unary(UNARY[kind], a)
