"""The gated delta rule, for many tokens at once. Yang et al., arXiv 2412.06464."""

import torch
from torch import Tensor

CHUNK = 64


def delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the next state, which is [batch, value heads, key size, value size].

    What each token writes depends linearly on what those before it wrote: a triangular system.
    """
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k))
    v, log_decay, rate = v.transpose(1, 2), log_decay.mT[..., None], rate.mT[..., None]
    # [batch, heads, i, j]: what is left at token i of token j's write. Each sum starts at its own
    # j, since a difference of two long sums loses digits.
    between = log_decay.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2).exp().tril()
    since_start = log_decay.cumsum(2).exp()
    overlap = (rate * (k @ k.mT) * between).tril(-1)
    wanted = rate * (v - since_start * (k @ state))
    writes = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    y = since_start * (q @ state) + ((q @ k.mT) * between) @ writes
    state = since_start[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ writes
    return y.transpose(1, 2), state


def delta_rule(*inputs: Tensor) -> Tensor:
    """From position 0. The inputs are a `DeltaRule` node's."""
    _, k, v, *_ = inputs
    state, outputs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for chunk in zip(*(x.split(CHUNK, 1) for x in inputs), strict=True):
        y, state = delta_chunk(state, *chunk)
        outputs.append(y)
    return torch.cat(outputs, 1)
