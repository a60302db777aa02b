"""The layers that keep a state of fixed size. A step's padding must not enter it."""

from functools import reduce

import torch
from torch import Tensor

from edgeproof.formats.litertlm.writing.positions import Positions
from edgeproof.formats.litertlm.writing.subgraph import Subgraph, Value

LEVELS = 5
BLOCK = 2**LEVELS
"""The tokens that are solved for together. The work for each grows with the square of it."""


def convolve(positions: Positions, name: str, x: Value, weight: Tensor) -> tuple[Value, Value]:
    """The outputs and the next state, [1, taps - 1, channels]. `weight` is [channels, taps]."""
    g = positions.g
    channels, taps = weight.shape
    tokens = positions.tokens
    earlier = g.mul(g.input(name, (1, taps - 1, channels)), positions.continues)
    padded = g.concat([earlier, g.reshape(x, 1, tokens, channels)], axis=1)
    terms = (g.mul(g.slice(padded, tap, tokens, axis=1), weight[:, tap]) for tap in range(taps))
    y = g.reshape(reduce(g.add, terms), *x.shape)
    if tokens == 1:
        return y, g.slice(padded, 1, taps - 1, axis=1)
    return y, g.gather(padded, g.add(positions.count, torch.arange(taps - 1)), axis=1)


def delta_rule(positions: Positions, name: str, inputs: list[Value]) -> tuple[Value, Value]:
    """The outputs and the next state, [1, value heads, key size, value size]."""
    g = positions.g
    tokens = positions.tokens
    _, _, heads, size = inputs[2].shape
    state = g.input(name, (1, heads, inputs[1].shape[-1], size))
    q, k, v = (_by_head(g, x, heads) for x in inputs[:3])
    log_decay, rate = (_by_head(g, g.reshape(x, 1, tokens, heads, 1), heads) for x in inputs[3:])
    if tokens == 1:
        decayed = g.mul(state, g.mul(g.unary("EXP", log_decay), positions.continues))
        y, state = _one_token(g, decayed, q, k, v, rate)
        return g.transpose(y, 0, 2, 1, 3), state
    real = g.reshape(positions.real, 1, 1, tokens, 1)
    headed = (q, k, v, g.mul(log_decay, real), g.mul(rate, real))
    state = g.mul(state, positions.continues)
    outputs = []
    for start in range(0, tokens, BLOCK):
        length = min(BLOCK, tokens - start)
        y, state = _block(g, state, *(g.slice(x, start, length, axis=2) for x in headed))
        outputs.append(y)
    return g.transpose(g.concat(outputs, axis=2), 0, 2, 1, 3), state


def _by_head(g: Subgraph, x: Value, heads: int) -> Value:
    """[1, tokens, its heads, size] -> [1, heads, tokens, size]. Neighbours may share a head."""
    _, tokens, own_heads, size = x.shape
    repeated = g.tile(x, heads // own_heads)
    return g.transpose(g.reshape(repeated, 1, tokens, heads, size), 0, 2, 1, 3)


def _one_token(
    g: Subgraph, decayed: Value, q: Value, k: Value, v: Value, rate: Value
) -> tuple[Value, Value]:
    recalled = g.matmul(g.concat([k, q], axis=2), decayed)
    change = g.mul(rate, g.sub(v, g.slice(recalled, 0, 1, axis=2)))
    own = g.mul(change, g.reduce("SUM", g.mul(q, k)))
    y = g.add(g.slice(recalled, 1, 1, axis=2), own)
    return y, g.add(decayed, g.matmul(g.transpose(k, 0, 1, 3, 2), change))


def _block(
    g: Subgraph, state: Value, q: Value, k: Value, v: Value, log_decay: Value, rate: Value
) -> tuple[Value, Value]:
    """Each token's change to the state depends on those before it: a triangular system."""
    _, heads, tokens, _ = q.shape
    row = torch.arange(tokens)[:, None]
    column = torch.arange(tokens)

    def mask(chosen: Tensor) -> Tensor:
        return chosen[None, None].float()

    def decay(logs: Value, summed: Tensor) -> Value:
        """[1, heads, rows, tokens]. Each span has its own sum, since a difference loses digits."""
        return g.unary("EXP", g.linear(logs, summed.float()))

    logs = g.reshape(log_decay, 1, heads, 1, tokens)
    since_start = g.reshape(decay(logs, row >= column), *log_decay.shape)
    until_end = g.reshape(decay(logs, row < column), *log_decay.shape)
    after_write = g.mul(g.tile(logs, tokens, axis=2), mask(row < column))
    between = g.transpose(decay(after_write, row >= column), 0, 1, 3, 2)
    between = g.mul(between, mask(row >= column))  # What is left at token i of token j's write.
    overlap = g.mul(g.matmul(g.mul(k, rate), k, transposed=True), between)

    # The inverse of 1 + overlap, for diagonal blocks that double. Its power series would overflow.
    corners = [(row > column) & ((row ^ column) >> level == 1) for level in range(LEVELS)]
    inverse = g.add(g.mul(overlap, -mask(corners[0])), mask(row == column))
    for corner in filter(torch.any, corners[1:]):
        reached = g.matmul(inverse, g.mul(overlap, mask(corner)))
        inverse = g.sub(inverse, g.matmul(reached, inverse))

    wanted = g.mul(g.sub(v, g.mul(g.matmul(k, state), since_start)), rate)
    changes = g.matmul(inverse, wanted)
    within = g.matmul(g.mul(g.matmul(q, k, transposed=True), between), changes)
    y = g.add(g.mul(g.matmul(q, state), since_start), within)
    kept = g.mul(state, g.slice(since_start, tokens - 1, 1, axis=2))
    written = g.matmul(g.transpose(k, 0, 1, 3, 2), g.mul(changes, until_end))
    return y, g.add(kept, written)
