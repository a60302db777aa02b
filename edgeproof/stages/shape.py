"""Count a model's weights and cache from its config and the sizes of its files."""

from dataclasses import dataclass
from typing import Any

from edgeproof.checkpoint.source import Checkpoint

EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class Block:
    weights: int
    inner: int
    cached: int = 0
    """The numbers that it keeps for each position."""
    sliding: bool = False
    state: int = 0
    """The numbers that it keeps whatever the position."""


class Shape:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int | None = None) -> None:
        """`vocabulary` is how many tokens are kept, if not all."""
        config = checkpoint.text_config()
        self.stored = sum(checkpoint.full.weights.values())
        # Google's multimodal Gemma 3 configs leave the vocabulary and the heads to the defaults.
        whole, self.width = config.get("vocab_size", 262_208), config.get("hidden_size", 0)
        self.layers = [_block(config, at) for at in range(config.get("num_hidden_layers", 0))]
        self.inner = max((layer.inner for layer in self.layers), default=0)
        self.cache_per_token = 4 * sum(layer.cached for layer in self.layers)
        per_layer = len(self.layers) * (config.get("hidden_size_per_layer_input") or 0)
        blocks = sum(layer.weights for layer in self.layers)
        tables = whole * (self.width + per_layer)
        self.parameters = self.stored / _bytes_a_weight(
            config, self.stored / (blocks + tables or 1)
        )
        if checkpoint.base or checkpoint.adapter_weights:
            self.stored += int(4 * self.parameters)  # An adapter is merged in fp32.
        # The files may hold a vision tower too, and a config may not say that a layer has no gate.
        room = self.parameters - tables
        self.blocks = min(blocks, room)
        tied = config.get("tie_word_embeddings", room < self.blocks + whole * self.width)
        self.vocabulary = min(whole, vocabulary or whole)
        self.tables = self.vocabulary * self.width * (1 if tied else 2)
        self.lookups = self.vocabulary * per_layer
        """The weights of the embeddings that each layer has for itself."""


def _bytes_a_weight(config: dict[str, Any], apparent: float) -> int:
    """Old configs do not name their type."""
    if named := config.get("dtype") or config.get("torch_dtype"):
        return 4 if named == "float32" else 2
    return 4 if apparent > 3 else 2


def _block(config: dict[str, Any], index: int) -> Block:
    def of_layer(value: Any) -> Any:
        return value[index % len(value)] if isinstance(value, list) and value else value

    kind = of_layer(config.get("layer_types")) or "sliding_attention"
    if "full_attn_idxs" in config and not config.get("layer_types"):
        kind = "full_attention" if index in (config["full_attn_idxs"] or [index]) else "conv"
    own = {int(at): keys for at, keys in (config.get("per_layer_config") or {}).items()}
    config = {key: of_layer(value) for key, value in (config | own.get(index, {})).items()}
    width, heads = config.get("hidden_size", 0), config.get("num_attention_heads")
    shares = index >= config["num_hidden_layers"] - (config.get("num_kv_shared_layers") or 0)
    inner = config.get("intermediate_size") or config.get("block_ff_dim") or 4 * width
    inner *= 2 if shares and config.get("use_double_wide_mlp") else 1
    experts = max(config.get(key) or 0 for key in EXPERTS)
    matrices = 2 if "activation_function" in config else 3  # Only families with no gate say so.
    rest = matrices * width * (experts * (config.get("moe_intermediate_size") or inner) or inner)
    rest += 3 * width * (config.get("hidden_size_per_layer_input") or 0)
    if kind == "conv":
        return Block(rest + 4 * width**2, inner, state=width * config.get("conv_L_cache", 0))
    if kind == "linear_attention" and "linear_num_value_heads" in config:
        size = config["linear_key_head_dim"]
        keys = size * config["linear_num_key_heads"]
        values = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        return Block(rest + width * (2 * keys + 3 * values), inner, state=size * values)
    size = config.get("head_dim") or (width // heads if heads else 256)
    size = config.get("global_head_dim") or size if kind == "full_attention" else size
    cached = 0 if shares else 2 * size * (config.get("num_key_value_heads") or heads or 4)
    queries = size * (heads or 4) * (3 if config.get("attn_output_gate") else 2)
    return Block(rest + width * (queries + cached), inner, cached, kind == "sliding_attention")
