"""Find out what a module computes by running it, so that no table of families is needed."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.graph.evaluate import ACTIVATIONS, normalize, rotate
from edgeproof.graph.ledger import TOKENS, Arrange, Unsupported
from edgeproof.graph.nodes import Rotation

USUAL_EPSILONS = (1e-5, 1e-6)
MOST_OFFSET = 4
"""Some tables of positions begin with rows for padding."""


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def embedding_scale(module: Any) -> float:
    row, column = divmod(int(module.weight[:64].abs().argmax()), module.weight.shape[1])
    stored = float(module.weight[row, column])
    return float(module.forward(torch.tensor([[row]]))[0, 0, column]) / stored if stored else 1.0


def position_offset(table: Tensor, y: Tensor) -> int | None:
    """The row for position 0, if `y` is the table's rows for the first positions."""
    for offset in range(MOST_OFFSET + 1):
        if torch.equal(table[offset : offset + TOKENS].float().flatten(), y.flatten()):
            return offset
    return None


def activation(module: Any) -> str | None:
    x = 3 * _noise(256)
    y = module.forward(x.clone())
    same = (kind for kind, known in ACTIVATIONS.items() if torch.allclose(known(x), y, 1e-5, 2e-6))
    return next(same, None) if y.shape == x.shape else None


def norm(module: Any, like: Tensor, gated: bool) -> dict[str, Any] | None:
    """The fields of the `Norm` node that equals this module, before any gate of SiLU."""
    weight = getattr(module, "weight", None)
    bias = getattr(module, "bias", None)
    if any(each is not None and each.shape != like.shape[-1:] for each in (weight, bias)):
        return None
    stated = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    gate = [_noise(*like.shape, seed=1)] if gated else []
    # In the small one, epsilon matters.
    inputs = [size * (_noise(*like.shape) + 1) for size in (1, 1e-3)]
    outputs = [module.forward(x, *gate) for x in inputs]
    for eps, offset, centred in product(filter(None, (stated, *USUAL_EPSILONS)), (0, 1), (0, 1)):
        gain = offset + (0 if weight is None else weight)
        shift = 0 if bias is None else bias
        tried = [normalize(x, eps, bool(centred)) * gain + shift for x in inputs]
        tried = [y * F.silu(gate[0]) if gated else y for y in tried]
        if all(torch.allclose(*pair, 1e-4, 1e-5) for pair in zip(tried, outputs, strict=True)):
            return {"offset": offset, "centred": centred, "eps": eps}
    return None


def rotation(
    apply: Callable[[Tensor, Tensor], Tensor],
    frequencies: list[Tensor],
    like: Tensor,
    arrange: Arrange,
    context: int,
) -> Rotation:
    """The fixed rotation that equals `apply(x, positions)`, in a short text and a whole context."""
    x = _noise(*like.shape)
    spans = (torch.arange(TOKENS), torch.linspace(1, context - 1, TOKENS).long())
    samples = [(at, arrange(apply(x, at))) for at in spans]
    x = arrange(x)
    amplitude = round(float(samples[0][1][0, 0, 0] / x[0, 0, 0]), 6)
    for candidate, interleaved in product(frequencies, (False, True)):
        if 2 * len(candidate) <= x.shape[-1]:
            found = Rotation(
                frequencies=tuple(candidate.tolist()), amplitude=amplitude, interleaved=interleaved
            )
            if all(torch.allclose(rotate(x, found, at), y, 1e-4, 1e-4) for at, y in samples):
                return found
    raise Unsupported(
        "has a rotary embedding (RoPE) of an unknown kind, or one that changes with the length of "
        "the text, as the dynamic type does past the original length"
    )


def window(visible: Callable[..., Tensor], context: int) -> int | None:
    """How many keys a query sees, by the function from which transformers makes its mask."""
    zero = torch.tensor(0)
    keys = torch.arange(context)
    queries = torch.linspace(0, context - 1, TOKENS).long()[:, None]
    seen = visible(zero, zero, queries, keys).expand(TOKENS, context)
    reach = int(seen[-1].sum())
    distance = queries - keys
    if (seen & (distance < 0)).any():
        raise Unsupported("is not causal")
    if not torch.equal(seen, (distance >= 0) & (distance < reach)):
        raise Unsupported("sees its keys in fixed chunks, or another pattern that is not a window")
    return reach if reach < context else None
