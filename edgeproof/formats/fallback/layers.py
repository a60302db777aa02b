"""Turn a model's products into plain linear layers, which quantisers and partitioners know."""

from typing import Any

import torch
from torch import Tensor, nn


class Experts(nn.Module):
    """All experts as two products. Those that a token does not choose count with a weight of 0.

    A program has no data-dependent shapes, and XNNPACK takes only constant matrices.
    """

    def __init__(self, experts: Any) -> None:
        super().__init__()
        first = "gate_up_proj" if experts.has_gate else "up_proj"
        up, down = (experts._parameters.pop(name) for name in (first, "down_proj"))
        if experts.is_transposed:
            up, down = up.mT, down.mT  # [experts, outputs, inputs]
        self.count, self.rest = len(up), experts
        bias = getattr(experts, f"{first}_bias").flatten() if experts.has_bias else None
        self.up = linear(up.flatten(0, 1), bias)
        apart = down if experts.has_post_expert_norm else [down.transpose(0, 1).flatten(1)]
        self.down = nn.ModuleList(map(linear, apart))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        rest, every = self.rest, torch.arange(self.count)
        chosen = (top_k_index[..., None] == every).float()  # [tokens, k, experts]
        shares = (chosen * top_k_weights[..., None]).sum(1)
        inner = self.up(hidden_states).view(-1, self.up.out_features // self.count)
        inner = rest._apply_gate(inner) if rest.has_gate else rest.act_fn(inner)
        inner = inner.view(-1, self.count, inner.shape[-1])
        if not rest.has_post_expert_norm:
            y: Tensor = self.down[0]((inner * shares[..., None]).flatten(1))
            return y + shares @ rest.down_proj_bias if rest.has_bias else y
        y = torch.stack([down(inner[:, index]) for index, down in enumerate(self.down)], 1)
        y = y + rest.down_proj_bias if rest.has_bias else y
        normed = rest._apply_post_expert_norm(y.flatten(0, 1), every.repeat(y.shape[0]))
        return (normed.view_as(y) * shares[..., None]).sum(1)  # type: ignore[no-any-return]


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def make_plain(model: Any) -> None:
    """In place. The caller widens what it does not quantise."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        vars(module).pop("forward", None)  # It widened the weights on each use.
        if hasattr(module, "has_gate") and "down_proj" in module._parameters:
            model.set_submodule(name, Experts(module))
        elif isinstance(module, nn.Linear) and _only_multiplies(module):
            module.__class__ = nn.Linear


def _only_multiplies(module: nn.Linear) -> bool:
    if type(module) is nn.Linear:
        return True
    x = torch.linspace(-1, 1, module.in_features, dtype=module.weight.dtype).view(1, 1, -1)
    try:
        return torch.allclose(module(x), nn.Linear.forward(module, x), 1e-2, 1e-3)
    except (TypeError, RuntimeError):
        return False
