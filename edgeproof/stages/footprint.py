"""Predict a job's memory, disk use and file size from its config and the sizes of its files."""

import math

from edgeproof.checkpoint.source import Checkpoint
from edgeproof.config.recipe import DEFAULT_BITS_PER_WEIGHT, Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.process.memory import WIDEN_UP_TO_BYTES
from edgeproof.records.manifest import Route
from edgeproof.stages.shape import Shape

LIBRARIES_BYTES = 0.75e9
LEAST_BITS = 4.5
TOKEN_BYTES = 700
"""What the runner's tokenizer takes for each token of its vocabulary."""
STATE_COPIES = 4
"""A recurrent layer's state, and its snapshots."""
FEWEST_TOKENS, TOKENS_A_COLUMN, CALIBRATION_WORK = 8192, 16, 2.7e12
"""The work is tokens times the blocks' weights: under five minutes of two cores."""


def calibration_tokens(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """A fit to few tokens for each column learns their noise, so a small model takes more."""
    if recipe.calibration_tokens:
        return recipe.calibration_tokens
    shape = Shape(checkpoint)
    wanted = min(TOKENS_A_COLUMN * shape.inner, CALIBRATION_WORK / max(shape.blocks, 1))
    return FEWEST_TOKENS * max(1, int(wanted / FEWEST_TOKENS))


def peak_memory(checkpoint: Checkpoint, recipe: Recipe, context: int, route: Route) -> int:
    shape = Shape(checkpoint)
    table, fp32 = shape.vocabulary * shape.width, 4 * shape.parameters
    widened = fp32 if fp32 <= WIDEN_UP_TO_BYTES else 4 * table
    cache, logits = shape.cache_per_token * context, 4 * shape.vocabulary * 400
    artifact = shape.parameters * FORMATS[recipe.format].loaded_bytes(recipe.bits)
    stages = [
        shape.stored + widened + cache,
        2 * table + artifact + table * recipe.bits / 8 + cache + logits,
        shape.stored + logits + (0 if recipe.quantized else artifact),
    ]
    if recipe.calibrated:
        tokens = calibration_tokens(checkpoint, recipe)
        streams = 4 * tokens * (3 * shape.inner + 6 * shape.width)
        stages.append(shape.stored + widened + shape.cache_per_token * min(tokens, 12_288))
        stages.append(shape.stored + streams + 20 * shape.inner**2 + logits)
    return int(LIBRARIES_BYTES + max(stages))


def file_mb(checkpoint: Checkpoint, recipe: Recipe, block_bits: float | None = None) -> float:
    """By default, with the bits that the quantiser starts from. It adds more if the KL needs it."""
    shape, traits = Shape(checkpoint, recipe.vocabulary), FORMATS[recipe.format]
    tables = shape.tables + shape.lookups
    if not recipe.quantized:
        return float(recipe.bits * (shape.blocks + tables) / 8e6)
    half_head = _half_head(shape, recipe)
    limited = block_bits or recipe.bits_per_weight or recipe.max_size
    if not limited and (usual := traits.usual_bits(recipe.bits, shape.width)):
        bits = shape.blocks * usual[0] + (tables - half_head) * usual[1] + 16 * half_head
        return float(bits / 8e6)
    if recipe.bits == 8 or not traits.mixes_bits:
        block_bits = 8.1 if recipe.bits == 8 else LEAST_BITS
    elif block_bits is None:
        block_bits = recipe.bits_per_weight or (8.1 if recipe.max_size else DEFAULT_BITS_PER_WEIGHT)
        return min(file_mb(checkpoint, recipe, block_bits), recipe.max_size or math.inf)
    table_bits = traits.table_bits(recipe.bits)
    # A format that quantises its tables gives the per-layer ones the recipe's own bits.
    lookup_bits = LEAST_BITS if recipe.bits == 4 and table_bits < 16 else table_bits
    bits = shape.blocks * block_bits + shape.tables * table_bits + shape.lookups * lookup_bits
    return float((bits + half_head * (16 - table_bits)) / 8e6)


def _half_head(shape: Shape, recipe: Recipe) -> int:
    """How many of the tables' weights stay in fp16."""
    return int(shape.vocabulary * shape.width) if getattr(recipe, "head_bits", 8) == 16 else 0


def device_mb(checkpoint: Checkpoint, recipe: Recipe, context: int) -> float:
    """The file, a full cache, a packed copy of the head and the tokenizer, as in ExecuTorch."""
    shape, window = Shape(checkpoint, recipe.vocabulary), context
    if getattr(recipe, "ring_cache", False):
        window = min(checkpoint.text_config().get("sliding_window") or context, context)
    cached = sum(layer.cached * (window if layer.sliding else context) for layer in shape.layers)
    states = STATE_COPIES * sum(layer.state for layer in shape.layers)
    cache = cached * getattr(recipe, "cache_bits", 32) / 8 + 4 * states
    others = cache + shape.vocabulary * (shape.width * recipe.bits / 8 + TOKEN_BYTES)
    return float(file_mb(checkpoint, recipe) + others / 1e6)


def check_size(checkpoint: Checkpoint, recipe: Recipe) -> None:
    shape, traits = Shape(checkpoint, recipe.vocabulary), FORMATS[recipe.format]
    group = recipe.group_size or 32
    least = file_mb(checkpoint, recipe, 4 + (16 / group if isinstance(group, int) else 0))
    if bits := traits.least_table_bits:
        rounded = shape.tables - _half_head(shape, recipe)
        least -= rounded * (traits.table_bits(recipe.bits) - bits) / 8e6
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
    shape = Shape(checkpoint)
    trimmed = shape.stored if recipe.vocabulary else 0
    return int(
        missing + trimmed + shape.parameters * (3.5 if recipe.quantized else recipe.bits / 4)
    )
