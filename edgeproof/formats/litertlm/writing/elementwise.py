"""The nodes that need no position and no state. Values are [1, tokens, *node.shape]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgeproof.formats.litertlm.writing.subgraph import FLOAT, Subgraph, Value, options
from edgeproof.graph import nodes as n
from edgeproof.quantize.rotation import hadamard

UNARY = {"tanh": "TANH", "sigmoid": "LOGISTIC", "square": "SQUARE"}
UNARY |= {"sqrt": "SQRT", "rsqrt": "RSQRT"}


def translate(g: Subgraph, node: n.Node, inputs: Sequence[Value]) -> Value:
    x = inputs[0]
    match node:
        case n.Activation():
            return _activated(g, node.kind, x)
        case n.Add() | n.Mul() | n.Div():
            return g.binary(node.op.upper(), *inputs)
        case n.Clamp():
            return g.clamp(x, node.low, node.high)
        case n.Mean():
            return g.reduce("MEAN", x)
        case n.Affine():
            y = g.mul(x, torch.tensor(node.gain)) if node.gain else x
            return g.add(y, torch.tensor(node.shift)) if node.shift else y
        case n.Scale():
            return g.mul(x, node.factor)
        case n.Reshape():
            return g.reshape(x, *x.shape[:2], *node.shape)
        case n.Slice():
            return g.slice(x, node.start, node.shape[-1])
        case n.Concat():
            return g.concat(inputs)
    raise ValueError(f"{node.name} needs a position or a state")


def normalized(g: Subgraph, node: n.Norm, x: Value, gain: Tensor) -> Value:
    """As a composite, whose GPU kernel sums in fp32. In fp16, the square of 256 overflows."""

    def spelt_out(inner: Subgraph, x: Value, gain: Value) -> Value:
        variance = inner.add(inner.reduce("MEAN", inner.mul(x, x)), node.eps)
        return inner.mul(inner.mul(x, inner.unary("RSQRT", variance)), gain)

    if node.centred:
        x = g.sub(x, g.reduce("MEAN", x))
    return g.composite("odml.rms_norm", {"epsilon": node.eps}, spelt_out, x, g.constant(gain))


def rotated(g: Subgraph, x: Value) -> Value:
    """By the quantiser's Hadamard matrix, which is its own inverse."""
    _, tokens, width = x.shape
    matrix = hadamard(width)
    blocks = g.reshape(x, 1, tokens * width // len(matrix), len(matrix))
    return g.reshape(g.linear(blocks, matrix), *x.shape)


def _activated(g: Subgraph, kind: str, x: Value) -> Value:
    match kind:
        case "silu":
            return g.mul(x, g.unary("LOGISTIC", x))
        case "gelu" | "gelu_tanh":
            settings = options("GeluOptions", approximate=kind == "gelu_tanh")
            return g.op("GELU", [x], x.shape, FLOAT, settings)
        case "softplus":
            small = g.unary("EXP", g.unary("NEG", g.unary("ABS", x)))
            return g.add(g.clamp(x, 0, None), g.unary("LOG", g.add(small, 1)))
    return g.unary(UNARY[kind], x)
