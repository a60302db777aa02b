"""A tiny random model of any type in transformers, made by shrinking its default config."""

import dataclasses
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

VOCABULARY, POSITIONS, MOST_PARAMETERS = 384, 256, 2e7
DEPTH = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks"
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size "
    "pronunciation_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base",
    POSITIONS: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions "
    "context_length original_max_position_embeddings",
    128: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff "
    "d_inner feed_forward_size intermediate_size_mlp dense_intermediate_size mamba_d_ssm "
    "first_dense_intermediate_size mlp_only_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim "
    "lru_width input_embedding_size output_embedding_size ple_embed_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input router_hidden_size "
    "laurel_rank adapter_rank hc_lowrank global_head_dim block_multiple_of shape_embed_dim "
    "pronunciation_embed_dim",
    16: "head_dim v_head_dim swa_head_dim kv_channels d_head dim_head attention_head_size "
    "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim "
    "mamba_d_head mamba_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size query_pre_attn_scalar sliding_window sliding_window_size window_size "
    "attention_window_size attention_chunk_size local_attention index_topk",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_value_heads index_n_heads indexer_n_heads index_num_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mamba_dt_rank time_step_rank",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok "
    "num_experts_per_token moe_k moe_topk zero_expert_num encoder_layers num_encoder_layers "
    "o_groups attn_layer_period num_layers_per_stack",
    1: "n_group topk_group num_expert_group n_groups first_k_dense_replace attn_layer_offset "
    "n_input_layers n_output_layers n_recurrent_layers",
}
SMALL: dict[str, Any] = {name: size for size, names in SIZES.items() for name in names.split()}
FIXED = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "is_decoder": True}
FIXED |= dict.fromkeys(("initializer_range", "init_std"), 0.15)  # type: ignore[arg-type]
NEEDED: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dory": {"num_hidden_layers": 3, "layer_types": None},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"num_key_value_heads": 4, "swa_num_key_value_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "kolibri1_1": {"index_num_heads": 2},
    "longcat_flash": {"num_key_value_heads": 4, "head_dim": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""Where the defaults leave out a kind of layer that published models have, or do not run."""


class NotTiny(Exception):
    """No shrunken config gave a small model that runs."""


def tiny_model(model_type: str, layers: int = 2) -> Any:
    """The text model, in fp32 with eager attention, with sharp logits and no zero parameter.

    It has one layer of each kind that its config lists, and at least `layers`.
    """
    errors = []
    for settings in _candidates(model_type, layers):
        try:
            return _build(*settings)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {' '.join(str(error).split())}")
    raise NotTiny(errors[0])


def _candidates(model_type: str, least: int) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    try:
        whole = CONFIG_MAPPING[model_type]()
    except Exception as error:
        raise NotTiny(f"it has no default config: {type(error).__name__}") from None
    text = whole.get_text_config(decoder=True) if whole.sub_configs else whole
    kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), MODEL_FOR_CAUSAL_LM_MAPPING[type(whole)])
    heads: tuple[dict[str, int], ...] = ({}, {"num_key_value_heads": 4}, {"head_dim": 8})
    for depth, unset, more in product((None, 4), (False, True), heads):
        settings = (
            _shrunk(text, unset) | _layers(text, depth, least) | NEEDED.get(text.model_type, {})
        )
        if "layer_types" in NEEDED.get(text.model_type, ()) and settings["layer_types"]:
            settings["num_hidden_layers"] = len(settings["layer_types"])
        yield kind, type(text), settings | more


def _shrunk(config: Any, unset: bool) -> dict[str, Any]:
    """With `unset`, the sizes that have no default are given too."""
    settings: dict[str, Any] = {"is_decoder": True} if hasattr(config, "is_decoder") else {}
    values = config.to_dict()
    for name in (field.name for field in dataclasses.fields(config)):
        value = values.get(name)
        if name in FIXED:
            settings[name] = FIXED[name]
        elif name in config.sub_configs and value:
            part = getattr(config, name)
            settings[name] = _shrunk(part, unset) | _layers(part, 1)
        elif name in SMALL and (value or (unset and value is None)):
            settings[name] = SMALL[name]
    return settings


def _layers(config: Any, depth: int | None, least: int = 1) -> dict[str, Any]:
    """That many layers, or else one of each kind that the config lists."""
    values, fields = config.to_dict(), {field.name for field in dataclasses.fields(config)}
    names = [name for name in DEPTH.split() if name in fields]
    count = (values[names[0]] or 0) if names else 0
    lists = {
        name: values[name]
        for name in sorted(fields & values.keys())
        if isinstance(values[name], list) and len(values[name]) == count
    }
    shared = "num_kv_shared_layers" in fields
    if depth or not lists:
        return dict.fromkeys(names, depth or least) | (
            {"num_kv_shared_layers": 0} if shared else {}
        )
    kinds = [tuple(str(each[at]) for each in lists.values()) for at in range(count)]
    chosen = sorted(map(kinds.index, set(kinds)))[:6]
    chosen *= 2 if shared or len(chosen) < least else 1
    settings = {name: [each[at] for at in chosen] for name, each in lists.items()}
    sharing = {"num_kv_shared_layers": len(chosen) // 2} if shared else {}
    return settings | dict.fromkeys(names, len(chosen)) | sharing


@torch.no_grad()
def _build(kind: Any, config_kind: Any, settings: dict[str, Any]) -> Any:
    config = config_kind(**settings)
    with torch.device("meta"):
        if (count := kind._from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise NotTiny(f"{count:,} parameters are left")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager").float().eval()
    for weight in model.parameters():
        if weight.is_floating_point() and (weight.dim() == 1 or not weight.any()):
            weight += 0.2 * torch.randn_like(weight)
    if not model(input_ids=torch.arange(5, 25)[None]).logits.isfinite().all():
        raise NotTiny("its logits are not finite")
    return model
