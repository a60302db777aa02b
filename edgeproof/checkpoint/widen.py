"""Make a model compute in fp32 while its matrices stay in their 16-bit type."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edgeproof.checkpoint.matmul import widened_matmul


def widen_on_use(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma's must not keep a 16-bit rounding.
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module.forward)  # type: ignore[method-assign]
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embedding, module)  # type: ignore[method-assign]
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()


class _WidenedProduct(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **kwargs or {})
        x, weight, bias = args
        y = widened_matmul(x, weight)
        return y if bias is None else y + bias.float()


def _linear(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The module's own forward still runs, since a quantiser's may round the activations."""
    with _WidenedProduct():
        return forward(x)


def _embedding(module: nn.Embedding, tokens: Tensor) -> Tensor:
    """Run the module's own forward, which may scale its rows, on an fp32 table of the rows used."""
    table, padding = module.weight, module.padding_idx
    module.weight = nn.Parameter(table[tokens.flatten()].float(), requires_grad=False)
    module.padding_idx = None
    try:
        rows: Tensor = type(module).forward(module, torch.arange(tokens.numel()).view_as(tokens))
        return rows
    finally:
        module.weight, module.padding_idx = table, padding
