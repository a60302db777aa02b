"""GPT-2's `Conv1D` is a linear layer that is stored transposed."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def as_linear(model: PreTrainedModel) -> PreTrainedModel:
    """Make each an `nn.Linear`, whose `state_dict` still gives the stored layout."""
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear: Any = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight = nn.Parameter(module.weight.T.contiguous(), module.weight.requires_grad)
            linear.bias = module.bias
            linear.stored_transposed = True
            linear.register_state_dict_post_hook(_as_stored)
            model.set_submodule(name, linear)
    return model


def _as_stored(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[f"{prefix}weight"] = state[f"{prefix}weight"].T.contiguous()
