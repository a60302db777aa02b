"""A model of a checkpoint's architecture, with noise for weights, before any is downloaded."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from edgeproof.checkpoint.conv1d import as_linear
from edgeproof.checkpoint.load import architecture
from edgeproof.checkpoint.long_rope import settle_long_rope
from edgeproof.checkpoint.meta_model import meta_model
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.widen import widen_on_use

VOCABULARY = 512
DEPTH = 8


def stand_in(checkpoint: Checkpoint, context: int) -> PreTrainedModel:
    """With a small vocabulary and its first layers. All its matrices lie in one piece of memory."""
    kind, config = architecture(checkpoint)
    model = meta_model(kind, type(config).from_dict(_cut(config.to_dict())))
    generator = torch.Generator().manual_seed(0)
    made = dict[nn.Parameter, nn.Parameter]()
    parameters = [each for each in model.parameters() if each.is_floating_point()]
    noise = torch.randn(max(map(torch.numel, parameters)) + len(parameters), generator=generator)
    noise *= 0.02
    for offset, old in enumerate(parameters):
        values = noise[offset : offset + old.numel()].view(old.shape)
        made[old] = nn.Parameter(values if old.dim() > 1 else 1 + values, requires_grad=False)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, made.get(old, old))
    widen_on_use(settle_long_rope(as_linear(model), context).eval())
    return model


def _cut(settings: dict[str, Any]) -> dict[str, Any]:
    depth = settings.get("num_hidden_layers") or 0
    # Some layers are named by their index, or counted from the last.
    counted = any(value for key, value in settings.items() if "shared_layers" in key)
    kept = depth if counted or settings.get("per_layer_config") else min(depth, DEPTH)
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == depth:
            settings[key] = value[:kept]
        elif "vocab_size" in key and isinstance(value, int):
            settings[key] = min(value, VOCABULARY)
        elif key == "pad_token_id":
            settings[key] = 0
    return settings | ({"num_hidden_layers": kept} if depth else {})
