"""Predict a job's memory, disk use and file size from its config and the sizes of its files."""

import math

from edgeproof.checkpoint.source import Checkpoint
from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.process.memory import WIDEN_UP_TO_BYTES

LIBRARIES_BYTES = 0.75e9
LEAST_BITS = 4.5
TOKEN_BYTES = 700
"""What the runner's tokenizer takes for each token of its vocabulary."""


class Shape:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.text_config()
        self.stored = sum(checkpoint.full.weights.values())
        wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
        self.parameters = self.stored / (4 if wide else 2)
        if checkpoint.base:
            self.stored += int(4 * self.parameters)  # An adapter is merged in fp32.
        # Google's multimodal Gemma 3 configs leave the vocabulary and the heads to the defaults.
        self.vocabulary = config.get("vocab_size", 262_208)
        self.width, heads = config.get("hidden_size", 0), config.get("num_attention_heads")
        head_size = config.get("head_dim") or (self.width // heads if heads else 256)
        self.inner = config.get("intermediate_size", 4 * self.width)
        keys = head_size * (config.get("num_key_value_heads") or heads or 4)
        self.cache_per_token = 8 * keys * config.get("num_hidden_layers", 0)
        table, queries = self.vocabulary * self.width, head_size * (heads or 4)
        layer = self.width * (2 * queries + 2 * keys + 3 * self.inner)
        # The files may hold a vision tower too, and a layer may have no gate.
        self.blocks = min(layer * config.get("num_hidden_layers", 0), self.parameters - table)
        untied = self.parameters >= self.blocks + 2 * table
        self.tables = table * (1 if config.get("tie_word_embeddings", not untied) else 2)


def peak_memory(checkpoint: Checkpoint, recipe: Recipe, context: int) -> int:
    shape = Shape(checkpoint)
    table, fp32 = shape.vocabulary * shape.width, 4 * shape.parameters
    widened = fp32 if fp32 <= WIDEN_UP_TO_BYTES else 4 * table
    cache, logits = shape.cache_per_token * context, 4 * shape.vocabulary * 400
    artifact = shape.parameters * FORMATS[recipe.format].loaded_bytes(recipe.bits)
    stages = [
        shape.stored + widened + cache,
        2 * table + artifact + table * recipe.bits / 8 + cache + logits,
        shape.stored + logits + (artifact if recipe.bits == 32 else 0),
    ]
    if recipe.calibrated:
        streams = 4 * recipe.calibration_tokens * (3 * shape.inner + 6 * shape.width)
        stages.append(
            shape.stored + widened + shape.cache_per_token * min(recipe.calibration_tokens, 12_288)
        )
        stages.append(shape.stored + streams + 20 * shape.inner**2 + logits)
    return int(LIBRARIES_BYTES + max(stages))


def file_mb(checkpoint: Checkpoint, recipe: Recipe, block_bits: float | None = None) -> float:
    """By default, with the bits that the quantiser starts from. It adds more if the KL needs it."""
    shape, traits = Shape(checkpoint), FORMATS[recipe.format]
    if recipe.bits == 32:
        return float(4 * (shape.blocks + shape.tables) / 1e6)
    if recipe.bits == 8 or not traits.mixes_bits:
        block_bits = 8.1 if recipe.bits == 8 else LEAST_BITS
    elif block_bits is None:
        block_bits = recipe.bits_per_weight or (8.1 if recipe.max_size else DEFAULT_BITS_PER_WEIGHT)
        return min(file_mb(checkpoint, recipe, block_bits), recipe.max_size or math.inf)
    return float((shape.blocks * block_bits + shape.tables * traits.table_bits(recipe.bits)) / 8e6)


def device_mb(checkpoint: Checkpoint, recipe: Recipe, context: int) -> float:
    """The file, a full cache, a packed copy of the head and the tokenizer, as in ExecuTorch."""
    shape, config = Shape(checkpoint), checkpoint.text_config()
    kinds = config.get("layer_types") or ["sliding_attention"]
    window = min(config.get("sliding_window") or context, context)
    sliding = kinds.count("sliding_attention") / len(kinds) if recipe.ring_cache else 0
    cache = shape.cache_per_token * (sliding * window + (1 - sliding) * context)
    others = cache + shape.vocabulary * (shape.width * recipe.bits / 8 + TOKEN_BYTES)
    return float(file_mb(checkpoint, recipe) + others / 1e6)


def check_size(checkpoint: Checkpoint, recipe: Recipe) -> None:
    least = file_mb(checkpoint, recipe, 4 + 16 / (recipe.group_size or 32))
    if recipe.max_size and recipe.max_size < least:
        raise InputError(
            f"max_size: {recipe.max_size:g} MB cannot be met. With every layer at 4 bits, "
            f"{checkpoint.name} takes over {least:.4g} MB."
        )


def disk_bytes(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """The download if it is still to come, the integers, and the artifact with its scratch copy."""
    parts = filter(None, (checkpoint, checkpoint.base))
    missing = sum(
        size for p in parts for name, size in p.weights.items() if not (p.folder / name).exists()
    )
    return int(missing + Shape(checkpoint).parameters * (8 if recipe.bits == 32 else 3.5))
