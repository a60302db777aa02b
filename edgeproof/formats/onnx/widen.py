"""Give browsers a quicker way to multiply by a small model's matrices.

onnxruntime has no WASM kernel for MatMulNBits. It expands the matrix in scalar code on every
call, where DequantizeLinear and Mul use SIMD. Each layer therefore sits in an If between the two,
whose condition and unused branch are folded away when the session is created.
"""

import torch

from edgeproof.formats.onnx.builder import Builder
from edgeproof.formats.onnx.matrix import Packed, multiply
from edgeproof.graph.nodes import Graph

MAX_WEIGHTS = 150_000_000
"""WebGPU takes the same branch, and moves more memory in it, so larger models keep MatMulNBits."""


def fits(graph: Graph) -> bool:
    return sum(node.shape[0] * graph.input_shape(node)[0] for node in graph.linears) <= MAX_WEIGHTS


def lacks_kernel(b: Builder) -> str:
    """A constant condition: whether the CPU lacks fused multiply-add, as WASM does.

    Those that have it have MatMulNBits kernels too, and that operator itself is never folded.
    (1 + e)² - (1 + 2e) is e² if fused, and rounds to zero if not.
    """
    e = 2.0**-13
    x = torch.tensor([[-1 - 2 * e, 1 + e]]).repeat(4, 1)
    y = torch.tensor([[1], [1 + e]]).repeat(1, 16)
    return b.op(
        "Less", b.op("ReduceMax", b.op("MatMul", x, y), keepdims=0), torch.tensor(e * e / 2)
    )


def multiply_either_way(b: Builder, condition: str, x: str, piece: Packed) -> str:
    y = b.name("If")
    ways = (lambda: [widened(b, x, piece)], lambda: [multiply(b, x, piece)])
    b.choose(condition, *ways, [y], torch.float32)
    return y


def widened(b: Builder, x: str, piece: Packed) -> str:
    """Loading folds the steps up to a byte for each weight. DequantizeLinear is never folded."""

    def byte(value: int) -> torch.Tensor:
        return torch.tensor(value, dtype=torch.uint8)

    values = b.op("Transpose", piece.values, perm=[1, 2, 0])  # [blocks, bytes, rows]
    if piece.bits == 4:  # A block becomes its even elements and then its odd ones, in x too.
        high = b.op("BitShift", values, byte(4), direction="RIGHT")
        values = b.op("Concat", b.op("BitwiseAnd", values, byte(15)), high, axis=1)
        pairs = b.op("Reshape", x, [0, 0, -1, piece.block // 2, 2])
        x = b.op("Reshape", b.op("Transpose", pairs, perm=[0, 1, 2, 4, 3]), [0, 0, piece.width])
    integers = b.op("DequantizeLinear", values, torch.tensor(1.0), byte(2 ** (piece.bits - 1)))
    expanded = b.op("Mul", integers, b.op("Unsqueeze", b.op("Transpose", piece.scales), [1]))
    return b.op("MatMul", x, b.op("Reshape", expanded, [piece.width, piece.rows]))
