"""An encoder's sizes and tensors, under llama.cpp's names."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from edgeproof_llama import gguf
from torch import Tensor, nn

from edgeproof.checkpoint.encoder import Dense
from edgeproof.encoders.families import bert, decoder
from edgeproof.encoders.forward import Program
from edgeproof.encoders.ops import Norm
from edgeproof.formats.gguf.encoder_refusals import POOLING
from edgeproof.records.encoding import RERANKER

BLOCK_NAMES = bert.Block(
    *("attn_q", "attn_k", "attn_v", "attn_output", "attn_output_norm"),
    *("ffn_up", "ffn_down", "layer_output_norm"),
)

Named = Iterator[tuple[str, nn.Module | Tensor]]
"""A module gives its weight and its bias."""


def add_sizes(writer: Any, program: Program) -> None:
    config = program.encoder.config
    is_bert = writer.arch == "bert"
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "hidden_dim", None) or config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    is_encoder = is_bert or writer.arch == "modern-bert"
    is_causal = not is_encoder and decoder.is_causal(config)
    writer.add_causal_attention(is_causal)
    # llama-server keeps a place for a decoder's next token.
    writer.add_context_length(program.encoder.encoding.limit + is_causal)
    _add_pooling(writer, program)
    if is_bert:
        writer.add_layer_norm_eps(program.body.embeddings.LayerNorm.eps)
        writer.add_token_type_count(1)
        return
    if is_encoder:
        writer.add_layer_norm_eps(config.norm_eps)
        writer.add_hidden_act(config.hidden_activation)
    else:
        size = program.body.layers[0].self_attn.head_dim
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(size)
        writer.add_value_length(size)
    _add_positions(writer, config)
    if _dense(program):
        for name in ("dense_2", "dense_3"):
            writer.add_dense_features_dims(name, config.hidden_size, config.hidden_size)


def tensors_of(program: Program, architecture: str) -> Named:
    yield from (
        _of_bert(program) if architecture == "bert" else _by_their_names(program, architecture)
    )
    layers = [part for part in program.head if isinstance(part, nn.Module)]
    names = ("cls", "cls.norm", "cls.output") if len(layers) == 3 else ("cls", "cls.output")
    yield from zip(names, layers, strict=False)
    dense = _dense(program)
    if dense:  # Older runtimes skip both layers unless they find two.
        yield "dense_2.weight", reduce(torch.matmul, reversed(dense))
        yield "dense_3.weight", torch.eye(program.width)


def _dense(program: Program) -> list[Tensor]:
    return [step.linear.weight for step in program.encoder.steps if isinstance(step, Dense)]


def _add_pooling(writer: Any, program: Program) -> None:
    pooling = gguf.PoolingType[POOLING[program.pooling]]
    if program.encoder.encoding.kind != RERANKER:
        writer.add_pooling_type(pooling)
        return
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_classifier_pooling_type(pooling)
    writer.add_classifier_activation(program.head[1])


def _add_positions(writer: Any, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if decoder.SLIDING not in rope:
        return
    writer.add_rope_freq_base_swa(rope[decoder.SLIDING]["rope_theta"])
    writer.add_sliding_window(2 * config.sliding_window)  # Both sides together.
    sliding = [kind == decoder.SLIDING for kind in config.layer_types]
    whole = [at for at, is_sliding in enumerate(sliding) if not is_sliding]
    # Older runtimes read only a period. ModernBERT's starts with its whole layer, and Gemma's ends.
    first = 0 if writer.arch == "modern-bert" else next(iter(whole), len(sliding))
    period = next(iter(whole[1:]), len(sliding)) if writer.arch == "modern-bert" else first + 1
    is_regular = whole == list(range(first, len(sliding), period))
    writer.add_sliding_window_pattern(period if is_regular else sliding)


def _of_bert(program: Program) -> Named:
    body = program.body
    types = bert.types_of(body)
    yield "token_embd", body.embeddings.word_embeddings
    yield (
        "token_types.weight",
        torch.zeros(1, body.config.hidden_size) if types is None else types[:1],
    )
    yield "position_embd.weight", bert.positions_of(body, program.encoder.encoding.limit)
    yield "token_embd_norm", body.embeddings.LayerNorm
    for at, block in enumerate(bert.blocks_of(body)):
        yield from (
            (f"blk.{at}.{name}", module) for name, module in zip(BLOCK_NAMES, block, strict=True)
        )


def _by_their_names(program: Program, architecture: str) -> Named:
    (kind,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, program.encoder.config.num_hidden_layers)
    prefix = "" if architecture == "modern-bert" else "model."
    for path, module in program.body.named_modules():
        if hasattr(module, "weight"):
            name = names.get_name(prefix + path)
            is_rms = not isinstance(module, nn.Linear | nn.Embedding | nn.LayerNorm)
            yield (f"{name}.weight", Norm.of(module).gain) if is_rms else (name, module)
