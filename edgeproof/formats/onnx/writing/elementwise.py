"""The nodes that have no weights and no state. Heads are flattened before and after each."""

import math

import torch

from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.graph import nodes as n

Elementwise = (n.Activation | n.Clamp | n.Add | n.Mul | n.Div | n.Mean | n.Affine) | (
    n.Scale | n.Reshape | n.Slice | n.Concat
)
ACTIVATIONS = {
    "gelu": "Gelu",
    "gelu_tanh": "FastGelu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "sqrt": "Sqrt",
}


def split(b: Builder, x: str, shape: tuple[int, ...]) -> str:
    return b.op("Reshape", x, [0, 0, *shape]) if len(shape) > 1 else x


def flatten(b: Builder, x: str, shape: tuple[int, ...]) -> str:
    return b.op("Reshape", x, [0, 0, math.prod(shape)]) if len(shape) > 1 else x


def activate(b: Builder, node: n.Activation, x: str) -> str:
    match node.kind:
        case "silu":
            return b.op("Mul", x, b.op("Sigmoid", x))
        case "square":
            return b.op("Mul", x, x)
        case "rsqrt":
            return b.op("Reciprocal", b.op("Sqrt", x))
    return b.op(ACTIVATIONS[node.kind], x)


def translate(
    b: Builder, graph: n.Graph, node: Elementwise, inputs: list[str], dtype: torch.dtype
) -> str:
    x = inputs[0]
    shapes = [graph.by_name[name].shape for name in node.inputs]

    def by_head(op: str, *more: list[int], **settings: int) -> str:
        heads = (split(b, *each) for each in zip(inputs, shapes, strict=True))
        return flatten(b, b.op(op, *heads, *more, **settings), node.shape)

    match node:
        case n.Activation():
            return activate(b, node, x)
        case n.Clamp():
            ends = (node.low, node.high)
            return b.op(
                "Clip", x, *("" if e is None else torch.tensor(e, dtype=dtype) for e in ends)
            )
        case n.Add() | n.Mul() | n.Div():
            op = type(node).__name__
            return b.op(op, *inputs) if shapes[0] == shapes[1] else by_head(op)
        case n.Mean():
            return by_head("ReduceMean", [-1])
        case n.Affine():
            for op, values in (("Mul", node.gain), ("Add", node.shift)):
                if values:
                    times = math.prod(node.shape[:-1]) if len(values) > 1 else 1
                    x = b.op(op, x, torch.tensor(values * times, dtype=dtype))
            return x
        case n.Scale():
            return b.op("Mul", x, torch.tensor(node.factor, dtype=dtype))
        case n.Reshape():
            return x
        case n.Slice():
            return by_head("Slice", [node.start], [node.start + node.shape[-1]], [-1])
        case n.Concat():
            return by_head("Concat", axis=-1)
