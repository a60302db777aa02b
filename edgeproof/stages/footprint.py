"""Predict a job's memory, disk use and file size from its config and the sizes of its files."""

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.recipe import ExecutorchRecipe, Pt2Recipe, Recipe
from edgeproof.errors import InputError
from edgeproof.formats import FORMATS
from edgeproof.process.memory import WIDEN_UP_TO_BYTES
from edgeproof.quantize.size import BITS_PER_MB, REST, SizeModel
from edgeproof.records.manifest import FALLBACK, Route
from edgeproof.stages.shape import Shape

LIBRARIES_BYTES = 0.75e9
LOGITS_HELD = 400
"""The most positions whose logits a stage holds at once."""
SAMPLED_AT_ONCE = 12_288
"""The most tokens in the cache while the model writes its calibration text."""
TOKEN_BYTES = 700
"""What the runner's tokenizer takes for each token of its vocabulary."""
STATE_COPIES = 4
"""A recurrent layer's state, and its snapshots."""
MIN_TOKENS = 8192
TOKENS_PER_COLUMN = 16
CALIBRATION_WORK = 2.7e12
"""The most tokens times the blocks' weights: under five minutes of two cores."""


def calibration_tokens(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """A fit to few tokens for each column learns their noise, so a small model takes more."""
    if recipe.calibration_tokens:
        return recipe.calibration_tokens
    shape = Shape(checkpoint)
    wanted = min(TOKENS_PER_COLUMN * shape.inner, CALIBRATION_WORK / max(shape.block_weights, 1))
    return MIN_TOKENS * max(1, int(wanted / MIN_TOKENS))


def peak_memory(checkpoint: Checkpoint, recipe: Recipe, context: int, route: Route) -> int:
    """The bytes that the job's largest stage takes."""
    shape = Shape(checkpoint)
    traits = FORMATS[recipe.format]
    table = shape.vocabulary * shape.width
    fp32 = 4 * shape.parameters
    generating = shape.stored_bytes + (fp32 if fp32 <= WIDEN_UP_TO_BYTES else 4 * table)
    cache = shape.cache_bytes_per_token * context
    logits = 4 * shape.vocabulary * LOGITS_HELD
    artifact = shape.parameters * traits.loaded_bytes(recipe.bits)

    stages = {
        "reference": generating + cache,
        "gates": 2 * table + artifact + table * recipe.bits / 8 + cache + logits,
        "lower": shape.stored_bytes + logits + (0 if recipe.quantized else artifact),
    }
    if route == FALLBACK:
        copies = shape.parameters * traits.fallback_bytes(recipe.bits)
        stages["lower"] = shape.stored_bytes + copies + 2 * cache
    if recipe.calibrated:
        tokens = calibration_tokens(checkpoint, recipe)
        sampled = shape.cache_bytes_per_token * min(tokens, SAMPLED_AT_ONCE)
        stages["calibrate"] = generating + sampled
        stages["quantize"] = shape.stored_bytes + _quantizer_bytes(shape, tokens, route) + logits
    return int(LIBRARIES_BYTES + max(stages.values()))


def _quantizer_bytes(shape: Shape, tokens: int, route: Route) -> int:
    """Both streams' activations, and a few Hessians."""
    floats_per_token = 3 * shape.inner * shape.experts + 6 * shape.width
    hessians = 20 * max(shape.inner, shape.width) ** 2
    if route != FALLBACK:
        return 4 * tokens * floats_per_token + hessians
    # A waiting pass holds all of a block's variables, and experts are joined in a copy.
    joined = shape.block_weights if shape.experts > 1 else 0
    return 4 * tokens * (floats_per_token + 8 * shape.width) + hessians + 2 * joined


def file_mb(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> float:
    """With the bits that the quantiser starts from. It adds more if the KL needs it."""
    if recipe.quantized:
        return _size_model(checkpoint, recipe, route).expected_mb(recipe)
    inventory = Shape(checkpoint, recipe.kept_tokens).inventory(route)
    weights = sum(matrix.size for matrix in (*inventory.blocks, *inventory.tables))
    return recipe.bits * (weights + inventory.floats) / BITS_PER_MB


def device_mb(checkpoint: Checkpoint, recipe: Recipe, context: int, route: Route) -> float:
    """The file, a full cache, a packed copy of the head and the tokenizer, as in ExecuTorch."""
    shape = Shape(checkpoint, recipe.kept_tokens)
    window = context
    if isinstance(recipe, ExecutorchRecipe | Pt2Recipe) and recipe.ring_cache:
        window = min(checkpoint.text_config().get("sliding_window") or context, context)
    cached = sum(layer.cached * (window if layer.sliding else context) for layer in shape.layers)
    cache_bits = recipe.cache_bits if isinstance(recipe, ExecutorchRecipe) else 32
    states = 4 * STATE_COPIES * sum(layer.state for layer in shape.layers)
    head_bits = max(recipe.bits, 8) if route == FALLBACK else recipe.bits
    per_token = shape.width * head_bits / 8 + TOKEN_BYTES
    beside_file = cached * cache_bits / 8 + states + shape.vocabulary * per_token
    return file_mb(checkpoint, recipe, route) + beside_file / 1e6


def check_size(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> None:
    """Refuse a `max_size` that the matrices alone are over. The rest is too rough a guess."""
    if not recipe.max_size:
        return
    sizes = _size_model(checkpoint, recipe, route)
    least = sum(size for part, size in sizes.sizes_mb(sizes.narrowest).items() if part != REST)
    if recipe.max_size < least:
        raise InputError(
            f"max_size: {recipe.max_size:g} MB cannot be met. With every layer at 4 bits, "
            f"{checkpoint.name} takes over {least:.4g} MB."
        )


def disk_bytes(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """The download if it is still to come, the integers, and the artifact with its scratch copy."""
    download = 0
    for part in filter(None, (checkpoint, checkpoint.base)):
        missing = [name for name in part.weights if not (part.folder / name).exists()]
        download += sum(part.weights[name] for name in missing)
    shape = Shape(checkpoint)
    trimmed = shape.stored_bytes if recipe.vocabulary else 0
    bytes_per_weight = 3.5 if recipe.quantized else recipe.bits / 4
    return int(download + trimmed + shape.parameters * bytes_per_weight)


def _size_model(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> SizeModel:
    inventory = Shape(checkpoint, recipe.kept_tokens).inventory(route)
    return SizeModel(inventory, FORMATS[recipe.format].scheme(recipe, route))
