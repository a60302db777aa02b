"""Let a browser expand a small model's blocks once, as it loads them.

onnxruntime has no WASM kernel for MatMulNBits: it expands the matrix on every call, which takes
eight times as long as a MatMul. Each such layer therefore sits in an If, whose condition
and unused branch are folded away when the session is created.
"""

import torch

from edgeproof.formats.onnx.builder import Builder
from edgeproof.formats.onnx.matrix import Packed, multiply, pack
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.rounding import Quantized

MAX_WEIGHTS = 128_000_000


def fits(graph: Graph) -> bool:
    blocks = graph.linears[:-1]
    return sum(node.shape[0] * graph.input_shape(node)[0] for node in blocks) <= MAX_WEIGHTS


def lacks_integer_kernel(b: Builder) -> str:
    """A constant condition. An integer kernel rounds activations, which loses 1 beside 1000."""
    x, weight = torch.zeros(1, 32), torch.zeros(16, 32, dtype=torch.int8)
    x[0, 0], x[0, 1], weight[:, 1] = 1000, 1, 1
    y = multiply(b, x, pack(b, Quantized(weight, torch.ones(16, 1), 4), torch.float32))
    return b.op("Greater", b.op("ReduceMax", y, keepdims=0), torch.tensor(0.5))


class Widener:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.condition = lacks_integer_kernel(b)
        self.identities: dict[int, str] = {}

    def multiply(self, x: str, piece: Packed) -> str:
        return self.b.choose(
            self.condition, lambda: self._widened(x, piece), lambda: multiply(self.b, x, piece)
        )

    def _widened(self, x: str, piece: Packed) -> str:
        """Multiplying an identity by each block expands it with the fewest fp32 intermediates."""
        b, block, blocks = self.b, piece.block, piece.width // piece.block
        if block not in self.identities:
            self.identities[block] = b.value(torch.eye(block))
        count = blocks * piece.rows
        values = b.op("Reshape", b.op("Transpose", piece.values, perm=[1, 0, 2]), [count, 1, -1])
        scales = b.op("Reshape", b.op("Transpose", piece.scales), [count, 1])
        each_block = Packed(values, scales, count, block, piece.bits, block)
        expanded = multiply(b, self.identities[block], each_block)  # [block, blocks * rows]
        x = b.op("Transpose", b.op("Reshape", x, [0, 0, blocks, block]), perm=[0, 1, 3, 2])
        x = b.op("Reshape", x, [0, 0, piece.width])
        return b.op("MatMul", x, b.op("Reshape", expanded, [piece.width, piece.rows]))
