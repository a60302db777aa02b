"""ModernBERT, with rotary positions, local attention and a gated feed-forward layer."""

from typing import Any

from edgeproof.encoders.ops import Attention, Ops, Reach, Rope, V


def states(ops: Ops[V], body: Any, limit: int, has_types: bool) -> V:
    config = body.config
    heads = config.num_attention_heads
    size = config.hidden_size // heads
    local = Reach(config.sliding_window, config.sliding_window)
    attentions = {
        kind: Attention(
            heads,
            heads,
            size,
            scale=size**-0.5,
            reach=local if kind == "sliding_attention" else Reach(),
            rope=Rope.of(body.rotary_emb, kind),
        )
        for kind in config.layer_types
    }
    x = ops.normed(ops.tokens(body.embeddings.tok_embeddings), body.embeddings.norm)
    for layer, kind in zip(body.layers, config.layer_types, strict=True):
        joined = ops.linear(ops.normed(x, layer.attn_norm), layer.attn.Wqkv)
        q, k, v = ops.split(joined, [config.hidden_size] * 3)
        x = ops.add(x, ops.linear(ops.attend(q, k, v, attentions[kind]), layer.attn.Wo))
        joined = ops.linear(ops.normed(x, layer.mlp_norm), layer.mlp.Wi)
        gate, up = ops.split(joined, [config.intermediate_size] * 2)
        inner = ops.mul(ops.activated(gate, config.hidden_activation), up)
        x = ops.add(x, ops.linear(inner, layer.mlp.Wo))
    return ops.normed(x, body.final_norm)
