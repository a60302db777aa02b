"""LongRoPE turns by other angles once a text passes the original length, at every position.

A cache cannot follow that, so a context past that length takes the long angles from the start, as
llama.cpp and vLLM do. The original that a file is held to does the same.
"""

from transformers import PreTrainedModel


def settle_long_rope(model: PreTrainedModel, context: int) -> PreTrainedModel:
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and context > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]
        for name, module in list(model.named_modules()):
            if getattr(module, "rope_type", None) == "longrope":
                model.set_submodule(name, type(module)(model.config).to(module.inv_freq.device))
    return model
