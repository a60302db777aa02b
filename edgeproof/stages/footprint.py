"""Predict a job's peak memory and disk use from its config and the sizes of its files."""

from edgeproof.checkpoint.source import Checkpoint
from edgeproof.config.recipe import Recipe
from edgeproof.formats import FORMATS
from edgeproof.process.memory import WIDEN_UP_TO_BYTES

LIBRARIES_BYTES = 0.75e9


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


def disk_bytes(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """The download if it is still to come, the integers, and the artifact with its scratch copy."""
    parts = filter(None, (checkpoint, checkpoint.base))
    missing = sum(
        size for p in parts for name, size in p.weights.items() if not (p.folder / name).exists()
    )
    return int(missing + Shape(checkpoint).parameters * (8 if recipe.bits == 32 else 3.5))
