"""Short convolutions and the gated delta rule, each with its state. Both compute in fp32.

Left padding adds nothing to a state, which is then still zero at a row's first token.
"""

from torch import Tensor

from edgeproof.formats.onnx.writing.attention import Sequence
from edgeproof.graph import nodes as n

SWAP = [0, 2, 1]


def convolve(sequence: Sequence, node: n.Convolve, x: str, weight: Tensor) -> str:
    b = sequence.b
    y = sequence.b.name("CausalConvWithState")
    past, present = sequence.state.fixed(node, "conv", node.shape[0], node.taps - 1)
    channels = b.op("Transpose", b.op("Mul", x, sequence.real), perm=SWAP)
    b.node("CausalConvWithState", [channels, weight.float(), "", past], [y, present])
    return b.op("Transpose", y, perm=SWAP)


def delta_rule(sequence: Sequence, node: n.DeltaRule, inputs: list[str]) -> str:
    b = sequence.b
    y = sequence.b.name("LinearAttention")
    q, k, v, log_decay, rate = inputs
    key_heads, key_size = sequence.graph.input_shape(node, 1)
    past, present = sequence.state.fixed(node, "recurrent", node.shape[0], key_size, node.shape[1])
    b.node(
        "LinearAttention",
        [q, k, v, past, log_decay, b.op("Mul", rate, sequence.real)],
        [y, present],
        q_num_heads=key_heads,
        kv_num_heads=node.shape[0],
        update_rule="gated_delta",
        scale=1.0,
    )
    return y
