"""Attention as XNNPACK's matrix products, which are several times as fast as the fused operator."""

import torch

from edgeproof.formats.executorch.assembler import Assembler, Value
from edgeproof.formats.executorch.xnnpack import Subgraph
from edgeproof.graph.nodes import Attention


def one_token(m: Assembler, node: Attention, q: Value, kv: list[Value], out: Value) -> None:
    """Keys and values are [positions, key heads × head size], and are read once, as they lie.

    A query is zero under all key heads but its own.
    """
    x, (heads, size) = Subgraph(m), node.shape
    shared = kv[0].shape[1] // size
    k, v = map(x.input, kv)
    own = torch.eye(shared).repeat_interleave(heads // shared, 0)  # [heads, shared]
    spread = x.mul(
        x.reshape(x.input(q), (heads, 1, size), free=0), x.constant(node.scale * own[..., None])
    )
    queries = x.reshape(spread, (heads, shared * size), free=0)
    y = x.matmul(x.unary("Softmax", x.matmul(queries, k, transposed=True)), v)
    if shared > 1:
        y = x.matmul(x.constant(own[:, None]), x.reshape(y, (heads, shared, size), free=0))
    x.call({x.reshape(y, q.shape): out})


def many_tokens(
    m: Assembler, node: Attention, q: Value, kv: list[Value], mask: Value, out: Value
) -> None:
    """Keys and values are [1, positions, key heads, head size]."""
    x = Subgraph(m)
    _, chunk, heads, size = q.shape
    shared = kv[0].shape[2]
    scaled = x.mul(x.input(q), x.constant(node.scale / (node.cap or 1)))
    grouped = x.reshape(scaled, (chunk, shared, heads // shared, size), free=0)
    k, v = (x.transpose(x.input(each), 2, 0, 1, 3) for each in kv)
    # [shared, heads // shared, queries, keys]
    scores = x.matmul(x.transpose(grouped, 1, 2, 0, 3), k, transposed=True)
    if node.cap:
        scores = x.mul(x.unary("Tanh", scores), x.constant(node.cap))
    weights = x.unary("Softmax", x.add(scores, x.input(mask)))
    x.call({x.reshape(x.transpose(x.matmul(weights, v), 2, 0, 1, 3), q.shape): out})
