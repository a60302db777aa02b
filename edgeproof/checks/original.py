"""The original model in stock transformers, as the standard that artifacts are held to."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.modeling_outputs import BaseModelOutputWithPast

from edgeproof.errors import RunnerError

STEP = 256


def _recurrent(cache: DynamicCache) -> bool:
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)


def _step(module: nn.Module, tokens: Tensor, cache: DynamicCache, **options: Any) -> Any:
    if _recurrent(cache):  # Not all of these count positions from their cache.
        options["position_ids"] = cache.get_seq_length() + torch.arange(tokens.shape[1])[None]
    return module(tokens, cache=cache, use_cache=True, **options)


class TransformersRunner:
    keeps_all = True

    def __init__(self, model: PreTrainedModel, context: int, stop_ids: list[int]) -> None:
        self.model = model
        self.context = context
        self.stop_ids = stop_ids
        self.reset()

    def reset(self) -> None:
        self.cache = DynamicCache(config=self.model.config)

    @torch.inference_mode()
    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        try:
            output = _step(self.model, torch.tensor([tokens]), self.cache, logits_to_keep=keep)
        except (RuntimeError, IndexError) as error:
            raise RunnerError(f"transformers rejected a step: {error}") from None
        logits: Tensor = output.logits[0, -keep:].float()
        return logits


class _States(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Each family's head passes on some further outputs of its own."""
        if name.startswith("_"):
            raise AttributeError(name)


def _body(model: PreTrainedModel) -> Any:
    """The module whose output the head reads."""
    base = model.model if model.base_model is model else model.base_model
    return getattr(base, "decoder", base)


@torch.inference_mode()
def final_states(model: PreTrainedModel, tokens: Sequence[int]) -> Tensor:
    """What the head reads at each position: [tokens, width], far smaller than the logits."""

    def states(tokens: Sequence[int], size: int) -> Tensor:
        cache = DynamicCache(config=model.config)
        steps = torch.tensor([tokens]).split(size, 1)
        return torch.cat([_step(_body(model), x, cache).last_hidden_state[0] for x in steps])

    if len(tokens) > STEP and _recurrent(DynamicCache(config=model.config)):
        # transformers' Mamba starts each step of several tokens from an empty state.
        whole = states(tokens[:6], 6)
        halves = states(tokens[:6], 3)
        if (whole - halves).abs().max() > 1e-3 * whole.abs().max():
            return states(tokens, len(tokens))
    return states(tokens, STEP)


@torch.inference_mode()
def logits_of(model: PreTrainedModel, states: Tensor) -> Tensor:
    """Through the model's own forward, since that may scale or cap what the head gives."""
    output = _States(last_hidden_state=states[None])
    with patch.object(_body(model), "forward", lambda *args, **kwargs: output):
        logits: Tensor = model(inputs_embeds=states[None]).logits[0]
    return logits
