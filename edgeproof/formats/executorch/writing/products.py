"""Attention as XNNPACK's matrix products, which are several times as fast as the fused operator."""

import torch

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.graph.nodes import Attention


def one_token(
    m: Assembler, node: Attention, q: Value, k: list[Value], v: list[Value], out: Value
) -> None:
    """Keys and values are [positions, key heads × head size], and are read once, as they lie.

    A query is zero under all key heads but its own. Kernels spread the queries so, and pick out
    the results, in less time than XNNPACK takes to wake its threads for that.
    """
    x = Subgraph(m)
    heads, size = node.shape
    shared = k[0].shape[1] // size
    owners = torch.arange(heads) // (heads // shared)
    places = torch.arange(heads) * shared + owners
    mixed = out
    if shared > 1:
        rows = [m.view(q, heads, size), torch.zeros(1, size)]
        picks = torch.full((heads * shared,), heads).index_copy(0, places, torch.arange(heads))
        padded = m.call("cat.out", rows, 0, out=m.tensor(heads + 1, size))
        q = m.call("index_select.out", padded, 0, picks, out=m.tensor(heads * shared, size))
        mixed = m.tensor(1, 1, heads * shared, size)

    def scaled(y: int, cache: list[Value]) -> int:
        """The scales of bytes go on the scores and the weights, which are far fewer."""
        for scales in cache[1:]:
            y = x.mul(y, x.matmul(x.constant(torch.eye(shared)[owners]), x.input(scales), True))
        return y

    queries = x.reshape(x.input(q), (heads, shared * size), free=0)
    queries = x.mul(queries, x.constant(node.scale / (node.cap or 1)))
    scores = scaled(x.matmul(queries, x.floats(k[0]), transposed=True), k)
    if node.cap:
        scores = x.mul(x.unary("Tanh", scores), x.constant(node.cap))
    y = x.matmul(scaled(x.unary("Softmax", scores), v), x.floats(v[0]))
    x.call({x.reshape(y, mixed.shape): mixed})
    if shared > 1:
        m.call("index_select.out", mixed, 2, places, out=out)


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
