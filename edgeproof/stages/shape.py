"""Estimate a model's matrices and cache from its config and the sizes of its files."""

from dataclasses import dataclass, replace
from typing import Any

from edgeproof.checkpoint.kind import ENCODERS
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.quantize.inventory import NODES_PER_MATRIX, Inventory, Matrix, Part, Unit
from edgeproof.records.manifest import FALLBACK, Route

EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
GEMMA_3_VOCABULARY = 262_208
GEMMA_3_HEADS = 4
GEMMA_3_HEAD_SIZE = 256
"""Google's multimodal Gemma 3 configs leave these three to transformers' defaults."""

Config = dict[str, Any]
Shapes = dict[str, tuple[int, int]]
"""Rows and width, by a matrix's name within its block."""


@dataclass(frozen=True)
class Block:
    matrices: tuple[Matrix, ...]
    inner: int
    """The width inside its feed-forward layer, or inside one expert."""
    experts: int
    cached: int = 0
    """How many numbers it keeps for each position."""
    sliding: bool = False
    state: int = 0
    """How many numbers it keeps whatever the position."""


class Shape:
    def __init__(self, checkpoint: Checkpoint, vocabulary: int | None = None) -> None:
        """`vocabulary` is how many tokens are kept, if not all."""
        config = checkpoint.text_config()
        self.encoding = checkpoint.encoding
        self.width: int = config.get("hidden_size") or 1
        self.layers = [_block(config, at) for at in range(config.get("num_hidden_layers", 0))]
        self.inner = max((layer.inner for layer in self.layers), default=0)
        self.experts = max((layer.experts for layer in self.layers), default=1)
        self.cache_bytes_per_token = 4 * sum(layer.cached for layer in self.layers)
        self.positions: int = config.get("n_positions") or 0
        """The rows of its table of learned positions."""
        if self.encoding and _is_bert(config):
            self.positions = self.encoding.limit
        self.heads: int = config.get("num_attention_heads") or 1
        self.multimodal = "text_config" in config
        self.lookup_width = len(self.layers) * (config.get("hidden_size_per_layer_input") or 0)
        """The width of the embeddings that the layers have for themselves, side by side."""

        all_tokens: int = config.get("vocab_size", GEMMA_3_VOCABULARY)
        self.all_tokens = all_tokens
        self.vocabulary = min(all_tokens, vocabulary or all_tokens)
        self._described = sum(each.size for layer in self.layers for each in layer.matrices)
        looked_up = all_tokens * (self.width + self.lookup_width)
        self.stored_bytes = sum(checkpoint.full.weights.values())
        apparent_bytes = self.stored_bytes / (self._described + looked_up)
        self.parameters = self.stored_bytes // _bytes_per_weight(config, apparent_bytes)
        if checkpoint.base or checkpoint.adapter_weights:
            self.stored_bytes += 4 * self.parameters  # An adapter is merged in fp32.

        # The files may hold a vision tower too, and a config may not say that a layer has no gate.
        others = self.parameters - looked_up
        self.block_weights = max(min(self._described, others), 0)
        head = all_tokens * self.width
        self.tied: bool = config.get("tie_word_embeddings", others < self.block_weights + head)
        self.tied |= bool(self.encoding)  # It has no head of tokens.
        self._stored_in_blocks = others if self.tied else others - head

    def inventory(self, route: Route) -> Inventory:
        """Matrices of the usual shapes, with their rows scaled to agree with the files' size."""
        weights = self.block_weights
        if route == FALLBACK and not self.multimodal:  # Its layers may be of any kind.
            weights = max(self._stored_in_blocks, 0)
        ratio = weights / max(self._described, 1)
        matrices = [
            replace(matrix, rows=round(matrix.rows * ratio))
            for layer in self.layers
            for matrix in layer.matrices
        ]
        return Inventory(
            units=tuple(Unit((matrix,)) for matrix in matrices),
            tables=self._tables(),
            unquantized=(),
            floats=self.width * (2 * len(self.layers) + self.positions) + self._encoder_floats(),
            nodes=NODES_PER_MATRIX * len(matrices),
            vocabulary=self.vocabulary,
        )

    def _encoder_floats(self) -> int:
        """Biases, and the layers that follow the pooling."""
        if not self.encoding:
            return 0
        biases = len(self.layers) * (7 * self.width + self.inner) if self.positions else 0
        after = sum(step.kind == "Dense" for step in self.encoding.steps) + (
            not self.encoding.pooling
        )
        return biases + after * self.width**2

    def _tables(self) -> tuple[Matrix, ...]:
        widths = {Part.TIED: self.width}
        if not self.tied:
            widths = {Part.EMBEDDING: self.width, Part.HEAD: self.width}
        if self.encoding:
            widths = {Part.EMBEDDING: self.width}
        if self.lookup_width:
            widths[Part.OTHER_TABLES] = self.lookup_width
        return tuple(
            Matrix(part.name, part.name, self.vocabulary, width, part)
            for part, width in widths.items()
        )


def _is_bert(config: Config) -> bool:
    return config.get("model_type") in ENCODERS and config["model_type"] != "modernbert"


def _bytes_per_weight(config: Config, apparent: float) -> int:
    """Old configs do not name their type."""
    named = config.get("dtype") or config.get("torch_dtype")
    if named:
        return 4 if named == "float32" else 2
    return 4 if apparent > 3 else 2


def _block(model: Config, index: int) -> Block:
    kind = _kind_of_layer(model, index)
    config = _config_of_layer(model, index)
    width = config.get("hidden_size") or 1
    first_sharing = config["num_hidden_layers"] - (config.get("num_kv_shared_layers") or 0)
    shares_cache = index >= first_sharing
    inner = config.get("intermediate_size") or config.get("block_ff_dim") or 4 * width
    if shares_cache and config.get("use_double_wide_mlp"):
        inner *= 2
    experts = max(config.get(key) or 1 for key in EXPERT_KEYS)
    if experts > 1:
        inner = config.get("moe_intermediate_size") or inner

    shapes = _feed_forward(config, width, experts * inner)
    cached = 0
    state = 0
    if kind == "conv":
        shapes["conv"] = (4 * width, width)
        state = width * config.get("conv_L_cache", 0)
    elif kind == "linear_attention" and "linear_num_value_heads" in config:
        keys = config["linear_key_head_dim"] * config["linear_num_key_heads"]
        values = config["linear_value_head_dim"] * config["linear_num_value_heads"]
        shapes["linear_attn"] = (2 * keys + 3 * values, width)
        state = config["linear_key_head_dim"] * values
    else:
        queries, keys = _attention_widths(config, width, kind)
        gates = queries if config.get("attn_output_gate") else 0
        shapes["self_attn.q_proj"] = (queries + gates, width)
        shapes["self_attn.o_proj"] = (width, queries)
        if not shares_cache:
            shapes["self_attn.k_proj"] = (keys, width)
            shapes["self_attn.v_proj"] = (keys, width)
            cached = 2 * keys

    matrices = []
    for short_name, (rows, columns) in shapes.items():
        name = f"model.layers.{index}.{short_name}"
        side_by_side = experts if short_name == "mlp.down_proj" else 1
        matrices.append(Matrix(name, f"{name}.weight", rows, columns, experts=side_by_side))
    return Block(tuple(matrices), inner, experts, cached, kind == "sliding_attention", state)


def _kind_of_layer(config: Config, index: int) -> str:
    if config.get("layer_types"):
        return str(_of_layer(config["layer_types"], index))
    if "full_attn_idxs" in config:
        attends = not config["full_attn_idxs"] or index in config["full_attn_idxs"]
        return "full_attention" if attends else "conv"
    return "sliding_attention"


def _config_of_layer(config: Config, index: int) -> Config:
    """The config with this layer's own keys, and its own entry of each list."""
    own = {int(at): keys for at, keys in (config.get("per_layer_config") or {}).items()}
    return {key: _of_layer(value, index) for key, value in (config | own.get(index, {})).items()}


def _of_layer(value: Any, index: int) -> Any:
    return value[index % len(value)] if isinstance(value, list) and value else value


def _feed_forward(config: Config, width: int, inner: int) -> Shapes:
    shapes = {"mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    # Only families with no gate have that key.
    if "activation_function" not in config and not _is_bert(config):
        shapes["mlp.gate_proj"] = (inner, width)
    if config.get("hidden_size_per_layer_input"):
        shapes["per_layer_input"] = (3 * config["hidden_size_per_layer_input"], width)
    return shapes


def _attention_widths(config: Config, width: int, kind: str) -> tuple[int, int]:
    """The width of a token's queries, and of its keys."""
    heads = config.get("num_attention_heads")
    size = config.get("head_dim") or (width // heads if heads else GEMMA_3_HEAD_SIZE)
    if kind == "full_attention":
        size = config.get("global_head_dim") or size
    heads = heads or GEMMA_3_HEADS
    return size * heads, size * (config.get("num_key_value_heads") or heads)
