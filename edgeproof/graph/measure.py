"""Find out what a module computes by running it, so that no table of families is needed."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from edgeproof.errors import InputError
from edgeproof.graph.evaluate import normalize, rotate
from edgeproof.graph.nodes import Rotation


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def embedding_scale(module: Any) -> float:
    row, column = divmod(int(module.weight[:64].abs().argmax()), module.weight.shape[1])
    stored = float(module.weight[row, column])
    return float(module.forward(torch.tensor([[row]]))[0, 0, column]) / stored if stored else 1.0


def norm(module: Any) -> dict[str, Any] | None:
    """The fields of the `Norm` node that equals this module, if there is one."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    eps = getattr(module, "eps", getattr(module, "variance_epsilon", None))
    if weight is None or weight.dim() != 1 or eps is None:
        return None
    x = _noise(1, 2, len(weight)) + 1
    y = module.forward(x) - (0 if bias is None else bias)
    for offset, centred in product((0.0, 1.0), (False, True)):
        if torch.allclose(normalize(x, eps, centred) * (weight + offset), y, 1e-4, 1e-5):
            return {"offset": offset, "centred": centred, "eps": eps}
    return None


def rotation(
    apply: Callable[..., tuple[Tensor, Tensor]],
    table: Callable[[Tensor], tuple[Tensor, Tensor]],
    candidates: list[Tensor],
    like: Tensor,
    context: int,
) -> Rotation:
    """The fixed rotation that equals the model's, both in a short text and across the context."""
    size = like.shape[-1]
    x = _noise(1, 3, 1, size)
    samples = []
    for positions in (torch.tensor([0, 1, 2]), torch.tensor([1, context // 2, context - 1])):
        heads_first = x.transpose(1, 2)
        rotated, _ = apply(heads_first, heads_first, *table(positions))
        samples.append((positions, rotated.transpose(1, 2)))
    amplitude = float(table(torch.tensor([0]))[0].max())
    for frequencies, interleaved in product(candidates, (False, True)):
        if 2 * len(frequencies) == size:
            found = Rotation(
                frequencies=tuple(frequencies.tolist()),
                amplitude=amplitude,
                interleaved=interleaved,
            )
            if all(torch.allclose(rotate(x, found, at), y, 1e-4, 1e-4) for at, y in samples):
                return found
    raise InputError(
        "its rotary embedding (RoPE) turns only part of a head, or changes with the length of the "
        "text. For the dynamic and longrope types, set a context within the original length"
    )
