"""The gated delta rule, for many tokens at once. Yang et al., arXiv 2412.06464."""

from collections.abc import Callable

import torch
from torch import Tensor

CHUNK = 64


def by_value_head(*inputs: Tensor) -> list[Tensor]:
    """A `DeltaRule` node's inputs, each as [batch, value heads, tokens, size]."""
    q, k, v, log_decay, rate = inputs
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return [x.transpose(1, 2) for x in (q, k, v, log_decay[..., None], rate[..., None])]


def outputs_and_writes(read: Callable[[Tensor], Tensor], *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`read` multiplies by the state before these tokens. Each adds `k ⊗ write` to the state.

    What a token writes depends linearly on what those before it wrote: a triangular system.
    """
    q, k, v, log_decay, rate = inputs
    # [batch, heads, i, j]: what is left at token i of token j's write. Each sum starts at its own
    # j, since a difference of two long sums loses digits.
    between = log_decay.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2).exp().tril()
    since_start = log_decay.cumsum(2).exp()
    overlap = (rate * (k @ k.mT) * between).tril(-1)
    wanted = rate * (v - since_start * read(k))
    writes = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    return since_start * read(q) + ((q @ k.mT) * between) @ writes, writes


def left_at_end(log_decay: Tensor) -> Tensor:
    """What is left of each token's write after the last. Both are [batch, heads, tokens, 1]."""
    later = torch.cat((log_decay[:, :, 1:], torch.zeros_like(log_decay[:, :, :1])), 2)
    return later.flip(2).cumsum(2).flip(2).exp()


def delta_chunk(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the next state, which is [batch, value heads, key size, value size]."""
    _, k, _, log_decay, _ = headed = by_value_head(*inputs)
    y, writes = outputs_and_writes(lambda x: x @ state, *headed)
    kept = log_decay.sum(2, keepdim=True).exp() * state
    return y.transpose(1, 2), kept + (k * left_at_end(log_decay)).mT @ writes


def delta_rule(*inputs: Tensor) -> Tensor:
    """From position 0."""
    _, k, v, *_ = inputs
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    outputs = []
    for chunk in zip(*(x.split(CHUNK, 1) for x in inputs), strict=True):
        y, state = delta_chunk(state, *chunk)
        outputs.append(y)
    return torch.cat(outputs, 1)
