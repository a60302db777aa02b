"""The original model in stock transformers, as the standard that artifacts are held to."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from edgeproof.errors import RunnerError

STEP = 256


class TransformersRunner:
    keeps_all = True

    def __init__(self, model: Any, context: int, stop_ids: list[int]) -> None:
        self.model, self.context, self.stop_ids = model, context, stop_ids
        self.reset()

    def reset(self) -> None:
        self.cache = DynamicCache(config=self.model.config)

    @torch.inference_mode()
    def feed(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        try:
            output = self.model(torch.tensor([tokens]), cache=self.cache, logits_to_keep=keep)
        except (RuntimeError, IndexError) as error:
            raise RunnerError(f"transformers rejected a step: {error}") from None
        logits: Tensor = output.logits[0].float()
        return logits


class _States(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Each family's head passes on some further outputs of its own."""
        if name.startswith("_"):
            raise AttributeError(name)


def _body(model: Any) -> Any:
    """The module whose output the head reads."""
    return getattr(model.base_model, "decoder", model.base_model)


@torch.inference_mode()
def final_states(model: Any, tokens: Sequence[int]) -> Tensor:
    """What the head reads at each position: [tokens, width], far smaller than the logits."""
    cache = DynamicCache(config=model.config)
    steps = torch.tensor([tokens]).split(STEP, 1)
    return torch.cat([_body(model)(step, cache=cache).last_hidden_state[0] for step in steps])


@torch.inference_mode()
def logits_of(model: Any, states: Tensor) -> Tensor:
    """Through the model's own forward, since that may scale or cap what the head gives."""
    output = _States(last_hidden_state=states[None])
    with patch.object(_body(model), "forward", lambda *args, **kwargs: output):
        logits: Tensor = model(inputs_embeds=states[None]).logits[0]
    return logits
