"""BERT and its kin, which have learned positions, and a norm after each sum."""

from dataclasses import replace
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from edgeproof.checkpoint.encoding import first_position
from edgeproof.encoders.ops import Attention, Ops, Relative, V


class Block(NamedTuple):
    """A layer's modules, or their paths in it."""

    query: Any = "attention.self.query"
    key: Any = "attention.self.key"
    value: Any = "attention.self.value"
    output: Any = "attention.output.dense"
    attention_norm: Any = "attention.output.LayerNorm"
    up: Any = "intermediate.dense"
    down: Any = "output.dense"
    output_norm: Any = "output.LayerNorm"


PATHS = {
    "albert": Block(
        query="attention.query",
        key="attention.key",
        value="attention.value",
        output="attention.dense",
        attention_norm="attention.LayerNorm",
        up="ffn",
        down="ffn_output",
        output_norm="full_layer_layer_norm",
    ),
    "deberta-v2": Block(
        query="attention.self.query_proj",
        key="attention.self.key_proj",
        value="attention.self.value_proj",
    ),
    "distilbert": Block(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
    ),
    "mpnet": Block(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
}


def blocks_of(body: Any) -> list[Block]:
    paths = PATHS.get(body.config.model_type, Block())
    return [Block(*map(layer.get_submodule, paths)) for layer in _layers(body)]


def positions_of(body: Any, limit: int) -> Tensor:
    """[limit, width]. Zeros for a model that has no such table."""
    table = body.embeddings.position_embeddings
    if table is None:
        return torch.zeros(limit, body.embeddings.word_embeddings.embedding_dim)
    first = first_position(body.config.model_type, body.config.pad_token_id)
    rows: Tensor = table.weight[first : first + limit]
    return rows


def types_of(body: Any) -> Tensor | None:
    table = getattr(body.embeddings, "token_type_embeddings", None)
    return None if table is None else table.weight


def activation_of(config: Any) -> str:
    return str(config.activation if config.model_type == "distilbert" else config.hidden_act)


def states(ops: Ops[V], body: Any, limit: int, has_types: bool) -> V:
    config = body.config
    x = _embedded(ops, body, limit, has_types)
    attention = _attention(body, limit)
    distances = _Distances(ops, body, limit) if config.model_type == "deberta-v2" else None
    for block in blocks_of(body):
        q, k, v = ops.project(x, block.query, block.key, block.value)
        attended = ops.attend(q, k, v, attention, distances.seen_by(block) if distances else None)
        x = ops.normed(ops.add(x, ops.linear(attended, block.output)), block.attention_norm)
        inner = ops.activated(ops.linear(x, block.up), activation_of(config))
        x = ops.normed(ops.add(x, ops.linear(inner, block.down)), block.output_norm)
    return x


def _layers(body: Any) -> list[Any]:
    config = body.config
    if config.model_type == "distilbert":
        return list(body.transformer.layer)
    if config.model_type != "albert":
        return list(body.encoder.layer)
    groups = body.encoder.albert_layer_groups
    count = config.num_hidden_layers
    return [each for at in range(count) for each in groups[at * len(groups) // count].albert_layers]


def _embedded(ops: Ops[V], body: Any, limit: int, has_types: bool) -> V:
    x = ops.tokens(body.embeddings.word_embeddings)
    if getattr(body.config, "position_biased_input", True):
        x = ops.add(x, ops.by_position(positions_of(body, limit)))
    types = types_of(body)
    if types is not None:
        x = ops.add(x, ops.by_type(types) if has_types else ops.constant(types[0]))
    x = ops.normed(x, body.embeddings.LayerNorm)
    if body.config.model_type == "albert":
        return ops.linear(x, body.encoder.embedding_hidden_mapping_in)
    return ops.linear(x, body.embeddings_project) if hasattr(body, "embeddings_project") else x


def _attention(body: Any, limit: int) -> Attention:
    config = body.config
    heads = config.num_attention_heads
    size = config.hidden_size // heads
    attention = Attention(heads, heads, size, scale=size**-0.5)
    if config.model_type == "deberta-v2":  # Its score is a sum of three.
        return replace(attention, scale=(3 * size) ** -0.5)
    if config.model_type == "mpnet":
        buckets = body.encoder.relative_position_bucket(torch.arange(1 - limit, limit))
        return replace(attention, by_distance=body.encoder.relative_attention_bias(buckets))
    return attention


class _Distances(Generic[V]):
    """DeBERTa v3's vectors for distances, which each layer reads as it does tokens."""

    def __init__(self, ops: Ops[V], body: Any, limit: int) -> None:
        self.ops = ops
        rows = body.encoder.get_rel_embedding()
        first = body.encoder.get_rel_pos(torch.empty(1, limit, 0))[0]  # [queries, keys]
        by_distance = torch.cat([first[1:, 0].flip(0), first[0]])
        self.buckets = (by_distance + len(rows) // 2).clamp(0, len(rows) - 1)
        self.vectors = ops.constant(rows[None])

    def seen_by(self, block: Block) -> Relative[V]:
        queries, keys, _ = self.ops.project(self.vectors, block.query, block.key, block.value)
        return Relative(queries, keys, self.buckets)
