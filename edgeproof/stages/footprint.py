"""Predict a job's memory, disk use and file size from its config and the sizes of its files."""

import math
from bisect import bisect_right

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.command import nearest_built_in
from edgeproof.config.recipe import FEWEST_TOKENS, ExecutorchRecipe, Pt2Recipe, Recipe
from edgeproof.formats import FORMATS
from edgeproof.process.memory import WIDEN_UP_TO_BYTES
from edgeproof.quantize.size import BITS_PER_MB, SizeModel
from edgeproof.records.manifest import DIRECT, FALLBACK, Route
from edgeproof.stages.download import estimated_side_bytes
from edgeproof.stages.shape import Shape

LIBRARIES_BYTES = 0.75e9
LOGITS_HELD = 400
"""The most positions whose logits a stage holds at once."""
SAMPLED_AT_ONCE = 12_288
"""The most tokens in the cache while the model writes its calibration text."""
CACHE_GROWTH = 1.1
"""It is copied for each new token, which leaves gaps in the heap."""
BACKWARD_TOKENS = 320
"""Two rows at once, and a quarter more for their gradients."""
TOKEN_BYTES = 700
"""What the runner's tokenizer takes for each token of its vocabulary."""
STATE_COPIES = 4
"""A recurrent layer's state, and its snapshots."""
MIN_TOKENS = 8192
SMOOTHED_TOKENS = 4096
TOKENS_STEP = 4096
TOKENS_PER_COLUMN = 8
CALIBRATION_WORK = 2.7e12
"""The most tokens times the blocks' weights: under five minutes of two cores."""
ESTIMATE_ROOM = 1.03
"""How far a size from the config may be under the true one."""
ONLY_TO_MEASURE = 1024
"""The tokens for an 8-bit recipe that would be calibrated only if it were over its `max_size`."""


def settled(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    """The recipe with the keys that depend on the model's size.

    An 8-bit one that must narrow layers fits them as its format's 4-bit recipe does, unless it
    names methods of its own.
    """
    if checkpoint.encoding and recipe.bits == 8 and not recipe.max_size:
        return _fitted_if_smoothed(checkpoint, recipe)
    if not recipe.calibrated:
        return recipe
    if recipe.bits == 8 and recipe.max_size:
        base = nearest_built_in(recipe)
        if fits_as_it_is(checkpoint, recipe):
            if not recipe.methods:
                return recipe.but(calibration_tokens=recipe.calibration_tokens or ONLY_TO_MEASURE)
        elif recipe.methods == base.methods:
            recipe = recipe.but(methods=nearest_built_in(recipe.but(bits=4)).methods)
            if recipe.calibration_tokens == base.calibration_tokens:
                recipe = recipe.but(calibration_tokens=None)
    return recipe.but(calibration_tokens=calibration_tokens(checkpoint, recipe))


def _fitted_if_smoothed(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    """Smoothing makes weights harder to round, so a built-in recipe fits them at 8 bits too."""
    base = nearest_built_in(recipe)
    scheme = size_model(checkpoint, recipe, DIRECT, None).scheme
    if scheme.smoothed and recipe.methods == base.methods:
        recipe = recipe.but(methods=(*base.methods, "gptq"))
        if recipe.calibration_tokens == base.calibration_tokens:
            recipe = recipe.but(calibration_tokens=SMOOTHED_TOKENS)
    if not recipe.calibrated:
        return recipe
    return recipe.but(calibration_tokens=calibration_tokens(checkpoint, recipe))


def calibration_tokens(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """A fit to few tokens for each column learns their noise, so a small model takes more."""
    if recipe.calibration_tokens:
        return recipe.calibration_tokens
    if checkpoint.encoding:  # Its texts are short, and more of them gain little.
        return MIN_TOKENS
    shape = Shape(checkpoint)
    wanted = min(TOKENS_PER_COLUMN * shape.inner, CALIBRATION_WORK / max(shape.block_weights, 1))
    return max(MIN_TOKENS, TOKENS_STEP * int(wanted / TOKENS_STEP))


def peak_memory(checkpoint: Checkpoint, recipe: Recipe, context: int, route: Route) -> int:
    """The bytes that the job's largest stage takes."""
    shape = Shape(checkpoint)
    if checkpoint.encoding:
        tokens = calibration_tokens(checkpoint, recipe) if recipe.calibrated else 0
        # The original is held twice while sentence-transformers loads it, and written once.
        weights = 12 * shape.parameters
        working = max(_attention_bytes(shape, context), _quantizer_bytes(shape, tokens, FALLBACK))
        return int(LIBRARIES_BYTES + weights + working)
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
        stages["calibrate"] = generating + CACHE_GROWTH * sampled + logits
        stages["quantize"] = shape.stored_bytes + _quantizer_bytes(shape, tokens, route) + logits
    return int(LIBRARIES_BYTES + max(stages.values()))


def _attention_bytes(shape: Shape, context: int) -> int:
    """An encoder's scores for one whole text, in the few copies that a runtime holds."""
    return 3 * 4 * shape.heads * context**2


def _quantizer_bytes(shape: Shape, tokens: int, route: Route) -> int:
    """Both streams' activations, a few Hessians, and the heap that the backward pass leaves."""
    floats_per_token = 3 * shape.inner * shape.experts + 6 * shape.width
    hessians = 20 * max(shape.inner, shape.width) ** 2
    backward = 4 * min(tokens, BACKWARD_TOKENS) * floats_per_token * len(shape.layers)
    if route != FALLBACK:
        return 4 * tokens * floats_per_token + hessians + backward
    # A waiting pass holds all of a block's variables, and experts are joined in a copy.
    joined = shape.block_weights if shape.experts > 1 else 0
    return 4 * tokens * (floats_per_token + 8 * shape.width) + hessians + backward + 2 * joined


def file_mb(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> float:
    """With the bits that the quantiser starts from. It adds more if the KL needs it."""
    tokens = _tokens(checkpoint, recipe, route)
    if recipe.quantized:
        return size_model(checkpoint, recipe, route, tokens).expected_mb(recipe)
    inventory = Shape(checkpoint, tokens).inventory(route)
    weights = sum(matrix.size for matrix in (*inventory.blocks, *inventory.tables))
    return recipe.bits * (weights + inventory.floats) / BITS_PER_MB


def download_mb(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> float:
    """That file, with all that an app downloads beside it."""
    shape = Shape(checkpoint, _tokens(checkpoint, recipe, route))
    beside = estimated_side_bytes(checkpoint, recipe, shape.vocabulary, shape.all_tokens)
    return file_mb(checkpoint, recipe, route) + beside / 1e6


def device_mb(checkpoint: Checkpoint, recipe: Recipe, context: int, route: Route) -> float:
    """The file, a full cache, a packed copy of the head and the tokenizer, as in ExecuTorch."""
    shape = Shape(checkpoint, _tokens(checkpoint, recipe, route))
    if checkpoint.encoding:  # A runtime packs its layers beside the file, at up to a byte a weight.
        packed = shape.block_weights * max(recipe.bits, 8) / 8
        return (
            file_mb(checkpoint, recipe, route) + (packed + _attention_bytes(shape, context)) / 1e6
        )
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


def size_model(
    checkpoint: Checkpoint, recipe: Recipe, route: Route, tokens: int | None
) -> SizeModel:
    """For a quantised recipe, with so many tokens or with all."""
    shape = Shape(checkpoint, tokens)
    traits = FORMATS[recipe.format]
    if checkpoint.encoding:
        scheme = traits.encoder_scheme(recipe, checkpoint.text_config()["model_type"])
    else:
        scheme = traits.scheme(recipe, route)
    if recipe.max_size:
        beside = estimated_side_bytes(checkpoint, recipe, shape.vocabulary, shape.all_tokens)
        scheme = scheme.but(side_bytes=beside)
    return SizeModel(shape.inventory(route), scheme)


def tokens_that_fit(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> int:
    """How many the recipe's `max_size` has room for, with the fewest bits in every layer."""

    def least_mb(tokens: int) -> float:
        sizes = size_model(checkpoint, recipe, route, tokens)
        return sizes.download_mb(sizes.narrowest)

    counts = range(1, Shape(checkpoint).all_tokens + 1)
    return bisect_right(counts, recipe.max_size or math.inf, key=least_mb)


def fits_as_it_is(checkpoint: Checkpoint, recipe: Recipe) -> bool:
    """Whether a `max_size` surely holds the model, with no layer narrowed and no more trimming."""
    if not recipe.max_size:
        return False
    sizes = size_model(checkpoint, recipe, DIRECT, recipe.kept_tokens)
    return ESTIMATE_ROOM * sizes.download_mb(sizes.widest) <= recipe.max_size


def _tokens(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> int | None:
    """The most that the job will keep, or None for all."""
    if recipe.vocabulary == "auto" and recipe.max_size:
        return max(FEWEST_TOKENS, tokens_that_fit(checkpoint, recipe, route))
    return recipe.kept_tokens
