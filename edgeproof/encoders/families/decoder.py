"""Llama, Mistral, Qwen and Gemma 3 with no cache, reading one way or both."""

from typing import Any

import torch

from edgeproof.encoders.ops import Attention, Norm, Ops, Reach, Rope, V

SLIDING = "sliding_attention"


def is_causal(config: Any) -> bool:
    both_ways = getattr(config, "use_bidirectional_attention", False)
    return bool(getattr(config, "is_causal", True)) and not both_ways


def layer_types(config: Any) -> list[str]:
    kind = SLIDING if getattr(config, "sliding_window", None) else "full_attention"
    return list(getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers)


def states(ops: Ops[V], body: Any, limit: int, has_types: bool) -> V:
    config = body.config
    is_gemma = config.model_type == "gemma3_text"
    activation = config.hidden_activation if is_gemma else config.hidden_act
    kinds = layer_types(config)
    ropes = {kind: Rope.of(body.rotary_emb, kind) for kind in kinds}
    x = ops.tokens(body.embed_tokens)
    if is_gemma:
        x = ops.mul(x, ops.constant(torch.tensor([config.hidden_size**0.5])))
    for layer, kind in zip(body.layers, kinds, strict=True):
        own = layer.self_attn
        attention = Attention(
            heads=config.num_attention_heads,
            key_heads=config.num_key_value_heads,
            size=own.head_dim,
            scale=own.scaling,
            reach=_reach(config, kind),
            rope=ropes[kind],
            norms=(Norm.of(own.q_norm), Norm.of(own.k_norm)) if hasattr(own, "q_norm") else None,
        )
        y = ops.normed(x, layer.input_layernorm)
        q, k, v = ops.project(y, own.q_proj, own.k_proj, own.v_proj)
        y = ops.linear(ops.attend(q, k, v, attention), own.o_proj)
        if is_gemma:  # It has a norm on each side of each half.
            x = ops.add(x, ops.normed(y, layer.post_attention_layernorm))
            y = ops.normed(x, layer.pre_feedforward_layernorm)
        else:
            x = ops.add(x, y)
            y = ops.normed(x, layer.post_attention_layernorm)
        gate, up = ops.project(y, layer.mlp.gate_proj, layer.mlp.up_proj)
        y = ops.linear(ops.mul(ops.activated(gate, activation), up), layer.mlp.down_proj)
        x = ops.add(x, ops.normed(y, layer.post_feedforward_layernorm) if is_gemma else y)
    return ops.normed(x, body.norm)


def _reach(config: Any, kind: str) -> Reach:
    window = config.sliding_window if kind == SLIDING else None
    if is_causal(config):
        return Reach(behind=window and window - 1, ahead=0)
    return Reach(window, window)
