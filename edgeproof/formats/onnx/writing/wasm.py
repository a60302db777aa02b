"""Multiply by a matrix with the operators that have SIMD kernels in WASM.

onnxruntime has no WASM kernel for MatMulNBits, and WebGPU has none for integer products. So each
product is an If between the two, which onnxruntime reduces to one branch as it loads the file.
"""

from typing import Any

import torch

from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.formats.onnx.writing.matrix import Packed, multiply
from edgeproof.graph.nodes import Graph

DIMENSION = "head_size"
"""The name of one cache's last dimension."""
MAX_WEIGHTS = 500_000_000
"""Loading spreads each weight to a byte, through copies that must all fit in WASM's 4 GB."""
TOP = 127.0
"""The integer that a block's largest activation becomes."""
FEW_TOKENS = 16
"""Integer products hold a partial sum for each block and token, so more tokens go in floats."""


def fits(graph: Graph) -> bool:
    return sum(node.shape[0] * graph.input_shape(node)[0] for node in graph.linears) <= MAX_WEIGHTS


def overrides(size: int) -> dict[str, Any]:
    """For config.json. The values of free dimensions are all that it can set for one device."""
    key = "free_dimension_overrides"
    return {key: {DIMENSION: size}, "device_config": {"wasm": {key: {DIMENSION: size + 1}}}}


def lacks_fused_multiply(b: Builder) -> str:
    """A constant, true in browsers: (1 + e)² - (1 + 2e) is e² if fused, and zero if not."""
    e = 2.0**-13
    x = torch.tensor([[-1 - 2 * e, 1 + e]]).repeat(4, 1)
    y = torch.tensor([[1], [1 + e]]).repeat(1, 16)
    return b.op(
        "Less", b.op("ReduceMax", b.op("MatMul", x, y), keepdims=0), torch.tensor(e * e / 2)
    )


class Switch:
    """One cache has a spare column in WASM, and its shape is the condition of every If."""

    def __init__(self, b: Builder, cache: str, size: int) -> None:
        self.b = b
        self.cache = cache
        self.size = size
        self.many: dict[str, str] = {}
        self.taken = b.name("If")
        zero = b.name("If")

        def is_wide() -> list[str]:
            row = b.op("ReduceSum", cache, [0, 1, 2], keepdims=0)  # Only a whole shape is folded.
            return [b.op("Greater", b.op("Shape", row), size)]

        # A native session needs no setting to drop the branch.
        native = b.op("Less", [0], 0)
        b.choose(
            lacks_fused_multiply(b),
            is_wide,
            lambda: [b.op("Identity", native)],
            [self.taken],
            torch.bool,
        )
        # Loading folds both branches before it drops one, so WASM's are constant only in WASM.
        ways = (lambda: [b.op("Abs", 0)], lambda: [b.op("Min", b.op("Size", cache), 0)])
        b.choose(self.taken, *ways, [zero], torch.int64)
        self.bytes = {x: b.cast(b.op("Add", zero, x), torch.uint8) for x in (0, 4, 15)}

    def narrowed(self) -> str:
        """The cache as attention takes it. While it is empty, its last size may be 0 too."""
        columns = self.b.op("Slice", self.cache, [0], [self.size], [3])
        return self.b.op("Reshape", columns, [0, 0, 0, self.size])

    def widen(self, cache: str, output: str) -> None:
        spare = self.b.op("Where", self.taken, [0] * 7 + [1], 0)
        self.b.node("Pad", [cache, spare], [output])

    def multiply(self, x: str, piece: Packed, tokens: str) -> str:
        """`x` has a row for each of `tokens`."""
        b = self.b
        y = self.b.name("If")
        if tokens not in self.many:
            self.many[tokens] = b.op("Greater", b.op("Size", tokens), FEW_TOKENS)
        many = self.many[tokens]
        ways = (lambda: [product(b, x, piece, many, self.bytes)], lambda: [multiply(b, x, piece)])
        b.choose(self.taken, *ways, [y], torch.float32)
        return y


def byte(value: int) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.uint8)


def product(b: Builder, x: str, piece: Packed, many: str, constants: dict[int, str]) -> str:
    """Loading folds the weights to a byte each, [blocks, block, rows]."""
    scope = b.scope
    b.scope = "wasm"  # These nodes are most of the graph, and names take room.
    if piece.bits == 4:  # A block becomes its even elements and then its odd ones, in x too.
        low = b.op("BitwiseAnd", piece.values, constants[15])
        high = b.op("BitShift", piece.values, constants[4], direction="RIGHT")
        values = b.op("Concat", low, high, axis=2)
    else:
        values = b.op("BitwiseOr", piece.values, constants[0])
    values = b.op("Transpose", values, perm=[1, 2, 0])
    scales = b.op("Div", piece.scales, torch.tensor(TOP))
    scales = b.op("Unsqueeze", b.op("Transpose", scales), [1])
    middle = byte(2 ** (piece.bits - 1))
    lanes = 8 // piece.bits
    parts = b.op("Reshape", x, [0, 0, -1, piece.block // lanes, lanes])

    def in_integers() -> list[str]:
        """With 8-bit activations in each block, as MatMulNBits has them."""
        blocks = b.op("Transpose", parts, perm=[0, 2, 1, 4, 3])
        blocks = b.op("Reshape", blocks, [0, 0, 0, piece.block])  # [batch, blocks, tokens, block]
        peaks = b.op("ReduceMax", b.op("Abs", blocks), [3])
        # A block of zeros rounds to any byte, and its peak of zero cancels that.
        rounded = b.op(
            "QuantizeLinear", b.op("Div", blocks, peaks), torch.tensor(1 / TOP), byte(128)
        )
        sums = b.op("MatMulIntegerToFloat", rounded, values, peaks, scales, byte(128), middle)
        return [b.op("ReduceSum", sums, [1], keepdims=0)]

    def in_floats() -> list[str]:
        rows = b.op("Reshape", b.op("Transpose", parts, perm=[0, 1, 2, 4, 3]), [0, 0, piece.width])
        weights = b.op("Mul", b.op("DequantizeLinear", values, torch.tensor(TOP), middle), scales)
        return [b.op("MatMul", rows, b.op("Reshape", weights, [piece.width, piece.rows]))]

    y = b.name("If")
    b.choose(many, in_floats, in_integers, [y], torch.float32)
    b.scope = scope
    return y
