"""Turn a model's products into plain linear layers, which quantisers and partitioners know."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class Experts(nn.Module):
    """All experts as two products. Those that a token does not choose count with a weight of 0.

    A program has no data-dependent shapes, and XNNPACK takes only constant matrices.
    """

    def __init__(self, stock: Any) -> None:
        """`stock` is transformers' module. It loses its matrices, and keeps the rest."""
        super().__init__()
        up_name = "gate_up_proj" if stock.has_gate else "up_proj"
        up = stock._parameters.pop(up_name)
        down = stock._parameters.pop("down_proj")
        if stock.is_transposed:
            up = up.mT  # [experts, outputs, inputs]
            down = down.mT
        self.count = len(up)
        self.stock = stock
        bias = getattr(stock, f"{up_name}_bias").flatten() if stock.has_bias else None
        self.up = _linear(up.flatten(0, 1), bias)
        self.down: nn.Linear | nn.ModuleList
        if stock.has_post_expert_norm:  # Each one's output is normed before they are added.
            self.down = nn.ModuleList(map(_linear, down))
        else:
            self.down = _linear(down.transpose(0, 1).flatten(1))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stock = self.stock
        chosen = (top_k_index[..., None] == torch.arange(self.count)).float()
        shares = (chosen * top_k_weights[..., None]).sum(1)  # [tokens, experts]
        inner = self.up(hidden_states).view(-1, self.up.out_features // self.count)
        inner = stock._apply_gate(inner) if stock.has_gate else stock.act_fn(inner)
        inner = inner.view(-1, self.count, inner.shape[-1])  # [tokens, experts, size]
        if isinstance(self.down, nn.ModuleList):
            return (self._normed_outputs(self.down, inner) * shares[..., None]).sum(1)
        inner = (inner * shares[..., None]).flatten(1)
        y: Tensor = self.down(inner)
        return y + shares @ stock.down_proj_bias if stock.has_bias else y

    def _normed_outputs(self, downs: nn.ModuleList, inner: Tensor) -> Tensor:
        """[tokens, experts, size] -> [tokens, experts, width]."""
        y = torch.stack([down(inner[:, index]) for index, down in enumerate(downs)], 1)
        if self.stock.has_bias:
            y = y + self.stock.down_proj_bias
        experts = torch.arange(self.count).repeat(y.shape[0])
        normed: Tensor = self.stock._apply_post_expert_norm(y.flatten(0, 1), experts)
        return normed.view_as(y)


def make_plain(model: PreTrainedModel) -> None:
    """Change the model in place. Its matrices keep their type, and are no longer widened on use."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        vars(module).pop("forward", None)
        if hasattr(module, "has_gate") and "down_proj" in module._parameters:
            model.set_submodule(name, Experts(module))
        elif isinstance(module, nn.Linear) and _only_multiplies(module):
            module.__class__ = nn.Linear


def embed_with(
    rows_of: Callable[[Tensor], Tensor], module: nn.Embedding, *args: Any, **kwargs: Any
) -> Any:
    """What the module's own forward gives, which may scale its rows, if `rows_of` finds those."""

    def embedding(tokens: Tensor, *others: Any, **options: Any) -> Tensor:
        return rows_of(tokens)

    with patch.object(nn.functional, "embedding", embedding):
        return type(module).forward(module, *args, **kwargs)


def _linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _only_multiplies(module: nn.Linear) -> bool:
    if type(module) is nn.Linear:
        return True
    x = torch.linspace(-1, 1, module.in_features, dtype=module.weight.dtype).view(1, 1, -1)
    try:
        return torch.allclose(module(x), nn.Linear.forward(module, x), 1e-2, 1e-3)
    except (TypeError, RuntimeError):
        return False
