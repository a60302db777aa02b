"""Make a model compute in fp32 while its matrices stay in their 16-bit type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from edgeproof.checkpoint.matmul import widened_matmul

READ_DIRECTLY = ("dt_proj",)
"""Linear layers whose weight their parent multiplies by itself, as Mamba's mixer does."""
CASTING_FAMILIES = ("ergo", "falcon_mamba", "mamba", "mamba2")
"""These cast activations to a weight's type, so they are exact only with all weights in fp32."""


def widen_on_use(model: PreTrainedModel) -> None:
    if model.config.model_type in CASTING_FAMILIES:
        model.float()
    for name, module in model.named_modules():
        if name.endswith(READ_DIRECTLY):
            module.float()
        if hasattr(module, "scalar_embed_scale"):  # Gemma's must not keep a 16-bit rounding.
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module.forward)  # type: ignore[method-assign]
        elif _is_token_table(module):
            module.forward = partial(_embedding, module)
        else:
            # Experts are stacked matrices, and those that are not transposed go through F.linear.
            experts = getattr(module, "is_transposed", None) is False
            if experts:
                module.forward = partial(_linear, module.forward)
            for parameter in module.parameters(recurse=False):
                if not (experts and parameter.dim() == 3):
                    parameter.data = parameter.data.float()


def _is_token_table(module: nn.Module) -> bool:
    """Other subclasses are tables of positions, which are small and take other arguments."""
    scaled = isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
    return scaled or type(module) is nn.Embedding


class _WidenedProduct(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **kwargs or {})
        return _product(*args, **kwargs or {})


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = widened_matmul(x, weight)
    return y if bias is None else y + bias.float()


def _linear(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The module's own forward still runs, since a quantiser's may round the activations."""
    with _WidenedProduct():
        return forward(*args, **kwargs)


def _embedding(module: nn.Embedding, tokens: Tensor) -> Tensor:
    """Run the module's own forward, which may scale its rows, on an fp32 table of the rows used."""
    table = module.weight
    padding = module.padding_idx
    module.weight = nn.Parameter(table[tokens.flatten()].float(), requires_grad=False)
    module.padding_idx = None
    try:
        rows: Tensor = type(module).forward(module, torch.arange(tokens.numel()).view_as(tokens))
        return rows
    finally:
        module.weight = table
        module.padding_idx = padding
