"""A model without its weights, for what its architecture alone decides."""

import copy
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

LARGE = 2**16


def meta_model(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Its matrices take no memory, and its buffers are as the model computes them in fp32."""
    stock: Any = torch.empty

    def empty(*size: Any, **options: Any) -> torch.Tensor:
        shaped: torch.Tensor = stock(*size, **options | {"device": "meta"})
        return shaped if shaped.numel() > LARGE else torch.zeros_like(shaped, device="cpu")

    with no_init_weights(), patch.object(torch, "empty", empty):
        return kind._from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
