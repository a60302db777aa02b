"""The text half of a multimodal model: its class, and which tensors are its own."""

import re
from typing import Any

from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

HOLDERS = ("language_model", "text_model", "llm")
"""The attributes under which transformers keeps it."""
TEXT_HALF = re.compile(rf"^(?:model\.)?(?:{'|'.join(HOLDERS)})\.(?:model\.|(?=(lm_head)))?")


def text_name(name: str) -> str:
    """transformers 4 and 5 nest it differently."""
    return TEXT_HALF.sub(lambda found: "" if found[1] else "model.", name)


def in_text_half(name: str, model: PreTrainedModel) -> bool:
    """The head is outside the holder, and some checkpoints have no holder."""
    first = name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
    return bool(TEXT_HALF.match(name)) or hasattr(model, first) or hasattr(model.base_model, first)


def with_own_stem(model: PreTrainedModel) -> PreTrainedModel:
    """Some text models name, as their base model, the attribute that a multimodal one has."""
    if model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"
    return model


def text_class(whole: PreTrainedConfig) -> type[PreTrainedModel] | None:
    text = type(whole.get_text_config())
    if text in MODEL_FOR_CAUSAL_LM_MAPPING:
        listed: type[PreTrainedModel] | None = MODEL_FOR_CAUSAL_LM_MAPPING[text]
        return listed
    # Some are listed under the whole model's type, which names their package.
    package = text.__module__.split(".")[-2]
    if package in CONFIG_MAPPING:
        listed = MODEL_FOR_CAUSAL_LM_MAPPING.get(CONFIG_MAPPING[package], None)
        if listed and listed.config_class is text:
            return listed
    if type(whole) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and text in MODEL_MAPPING:
        return None if text is type(whole) else _with_head(MODEL_MAPPING[text], text)
    return None


def _with_head(body: type[PreTrainedModel], text: type[PreTrainedConfig]) -> type[PreTrainedModel]:
    """For the text halves that transformers has no language model of."""

    base: Any = body.__base__

    class Headed(base, GenerationMixin):
        config_class = text
        base_model_prefix = "model"
        _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

        def __init__(self, config: PreTrainedConfig) -> None:
            super().__init__(config)
            self.model = body(config)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, input_ids: Any = None, logits_to_keep: int = 0, **inputs: Any) -> Any:
            output = self.model(input_ids=input_ids, **inputs)
            logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
            return CausalLMOutputWithPast(logits=logits, cache=output.cache)

    # transformers, and the tracer, look for a model's functions in the module of its class.
    Headed.__name__ = f"{body.__name__}ForCausalLM"
    Headed.__module__ = body.__module__
    return Headed
