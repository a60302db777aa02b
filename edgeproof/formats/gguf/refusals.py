"""What llama.cpp cannot run as it was trained, found without the weights."""

from typing import Any

from edgeproof_llama import gguf

from edgeproof.checkpoint.files import read_json
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.gguf.converter import OTHER_RECIPES, converting
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.prompts import check_prompts
from edgeproof.formats.gguf.vocabulary import vocabulary_file

NORMALISED_ROUTING = {"qwen3_moe": True, "qwen3_next": True, "qwen2_moe": False, "olmoe": False}
"""Whether llama.cpp makes the weights of a token's chosen experts add up to 1."""


def refuse_unfit(source: Tokenizer) -> None:
    config = read_json(source.path.with_name("config.json"))
    _refuse_scale(config)
    for key, value in _fixed(config).items():
        if config[key] != value:
            raise InputError(
                f"{key} is {config[key]}, and llama.cpp would take {value}. {OTHER_RECIPES}"
            )
    with converting(source, "model", {}) as new_converter:
        converter = new_converter()
        converter.prepare_metadata(vocab_only=True)
        with vocabulary_file(converter.gguf_writer) as file:
            try:
                fault = _fault(Llama(file), source)
            except RunnerError as error:
                fault = str(error)
    if fault:
        raise InputError(f"llama.cpp cannot use this model's tokenizer: {fault}. {OTHER_RECIPES}")


def refuse_lost_window(source: Tokenizer, window: int) -> None:
    with converting(source, "model", {}) as new_converter:
        converter = new_converter()
        converter.set_gguf_parameters()
    writer = converter.gguf_writer
    if gguf.Keys.Attention.SLIDING_WINDOW.format(arch=writer.arch) not in writer.kv_data[0]:
        raise InputError(
            f"llama.cpp runs this family without its sliding window of {window} tokens. "
            f"Set context to {window} or less, or choose a recipe of another format."
        )


def _refuse_scale(config: dict[str, int]) -> None:
    """Refuse an attention scale other than the usual, since a GGUF file has no key for it."""
    scalar = config.get("query_pre_attn_scalar")
    if not scalar:
        return
    if scalar not in (config["head_dim"], config["hidden_size"] // config["num_attention_heads"]):
        raise InputError(
            f"query_pre_attn_scalar is {scalar}, and llama.cpp always takes the head's size, "
            f"{config['head_dim']}. {OTHER_RECIPES}"
        )


def _fixed(config: dict[str, Any]) -> dict[str, object]:
    """What llama.cpp's code for a family assumes, whatever the file says."""
    fixed: dict[str, object] = {}
    if config["model_type"] in NORMALISED_ROUTING and "norm_topk_prob" in config:
        fixed["norm_topk_prob"] = NORMALISED_ROUTING[config["model_type"]]
    if config["model_type"].startswith(("qwen3_5", "qwen3_next")):
        fixed["linear_value_head_dim"] = config["linear_key_head_dim"]
    if config["model_type"] != "gemma3n_text":
        return fixed
    layers = config["num_hidden_layers"]
    return {
        "laurel_rank": 64,
        "hidden_size_per_layer_input": 256,
        "altup_active_idx": 0,
        "num_kv_shared_layers": max(layers - 20, 0),
        "activation_sparsity_pattern": [0.95 if at < 10 else 0.0 for at in range(layers)],
    }


def _fault(llama: Llama, source: Tokenizer) -> str | None:
    missing = [token for token in source.stop_ids if token not in llama.stop_ids]
    if missing:
        return f"a file has no room for the stop token {source.decode(missing[:1], special=True)}"
    failed = (each for each in check_prompts(llama, source) if each.status == "failed")
    return next((each.detail for each in failed), None)
