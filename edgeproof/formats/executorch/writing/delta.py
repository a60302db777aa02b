"""The gated delta rule, as XNNPACK's matrix products.

ExecuTorch's own operator has one name in 1.4 and another in 1.6, so a file cannot call it.
The state is [key heads, value heads for each, key size, value size].
"""

import torch
from torch import Tensor

from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.state import States
from edgeproof.formats.executorch.writing.xnnpack import Subgraph

LEVELS = 5
BLOCK = 2**LEVELS
"""The tokens that are solved for together. The work for each grows with the square of it."""


def delta_rule(m: Assembler, inputs: list[Value], states: States, count: Value) -> Value:
    """Of queries, keys, values, the logarithm of each head's decay, and its rate of writing."""
    most, *heads = inputs[2].shape[1:]
    key_heads, key_size = inputs[1].shape[2:]
    state = states.state(key_heads, heads[0] // key_heads, key_size, heads[1])
    out = m.tensor(1, most, *heads)
    with m.when(m.number("eq", count, 1)):
        _one_token(m, inputs, state, out)
    with m.when(m.number("gt", count, 1)):
        m.call("empty.out", [1, count, *heads], None, out=out)
        start = m.number("add", 0, 0)
        size = min(BLOCK, most)
        with m.until(start, count):
            end = m.number("sym_min", m.number("add", start, size), count)
            masks = m.constant(_masks())
            length = m.number("sub", end, start)
            masks = m.cut(m.cut(masks, 2, 0, length, size), 3, 0, length, size)
            block = [m.cut(each, 1, start, end, size) for each in inputs]
            m.write(_block(m, block, masks, state), out, start)
            m.assign(start, end)
    return out


def _one_token(m: Assembler, inputs: list[Value], state: Value, out: Value) -> None:
    x = Subgraph(m)
    heads, each, key_size, size = state.shape
    shapes = [(heads, 1, 1, key_size)] * 2 + [(heads, each, 1, last) for last in (size, 1, 1)]
    q, k, v, log_decay, rate = (
        x.reshape(x.input(value), shape, free=0)
        for value, shape in zip(inputs, shapes, strict=True)
    )
    decayed = x.mul(x.input(state), x.unary("Exp", log_decay))
    recalled = x.matmul(x.concat(k, q, axis=2), decayed)
    change = x.mul(rate, x.sub(v, x.slice(recalled, 0, 1, axis=2)))
    y = x.add(x.slice(recalled, 1, 1, axis=2), x.mul(x.matmul(q, k, transposed=True), change))
    written = x.mul(x.reshape(k, (heads, 1, key_size, 1), free=0), change)
    x.call({x.reshape(y, out.shape): out, x.add(decayed, written): state})


def _block(m: Assembler, inputs: list[Value], masks: Value, state: Value) -> Value:
    """Each token's change to the state depends on those before it: a triangular system."""
    x = Subgraph(m)
    heads, each, _, size = state.shape
    tokens = masks.shape[-1]

    def by_head(value: Value, last: int) -> int:
        y = x.reshape(x.input(value), (tokens, heads, each, last), free=0)
        return x.transpose(y, 1, 2, 0, 3)

    q, k = (x.transpose(x.input(value), 2, 0, 1, 3) for value in inputs[:2])
    v, log_decay, rate = map(by_head, inputs[2:], (size, 1, 1))
    own, earlier, later, *levels = (
        x.slice(x.input(masks), at, 1, axis=0) for at in range(masks.shape[0])
    )
    seen = x.add(own, earlier)
    s = x.input(state)

    def decay(mask: int, logs: int) -> int:
        """Summed afresh for each span, since a difference of running sums loses the small ones."""
        return x.unary("Exp", x.matmul(mask, logs))

    between = x.mul(decay(seen, x.mul(log_decay, earlier)), seen)  # [heads, each, tokens, tokens]
    since_start = decay(seen, log_decay)
    until_end = decay(later, log_decay)
    overlap = x.mul(x.mul(x.matmul(k, k, transposed=True), between), rate)
    # The inverse of 1 + overlap, for diagonal blocks that double. Its power series would overflow.
    inverse = x.sub(own, x.mul(overlap, levels[0]))
    for level in levels[1:]:
        inverse = x.sub(inverse, x.matmul(x.matmul(inverse, x.mul(overlap, level)), inverse))
    changes = x.matmul(inverse, x.mul(rate, x.sub(v, x.mul(since_start, x.matmul(k, s)))))
    within = x.matmul(x.mul(x.matmul(q, k, transposed=True), between), changes)
    y = x.transpose(x.add(x.mul(since_start, x.matmul(q, s)), within), 2, 0, 1, 3)
    whole = x.mul(*(x.slice(part, 0, 1, axis=2) for part in (since_start, until_end)))
    written = x.matmul(x.transpose(k, 0, 1, 3, 2), x.mul(until_end, changes))
    out = m.tensor(*inputs[2].shape)
    updated = m.tensor(*state.shape)
    x.call({x.reshape(y, out.shape): out, x.add(x.mul(whole, s), written): updated})
    m.write(updated, state, 0)
    return out


def _masks() -> Tensor:
    """The diagonal, below it, above it, and the lower left quarter of each level's blocks."""
    row = torch.arange(BLOCK)[:, None]
    column = torch.arange(BLOCK)
    levels = [(row > column) & ((row ^ column) >> level == 1) for level in range(LEVELS)]
    return torch.stack([row == column, row > column, row < column, *levels])[:, None].float()
