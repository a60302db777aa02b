"""Refuse a limit that the config shows cannot be met, and say which command meets it."""

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.command import command_of, nearest_built_in
from edgeproof.config.recipe import FEWEST_TOKENS, Recipe
from edgeproof.errors import InputError, UnmetLimit
from edgeproof.quantize.size import REST, SizeModel, rounded_up
from edgeproof.records.manifest import DIRECT, FALLBACK, Route
from edgeproof.stages.download import tokenizer_file
from edgeproof.stages.footprint import download_mb, size_model, tokens_that_fit
from edgeproof.stages.records import JobPlan

TOKENS_FOR_A_LANGUAGE = 24_576
TOKENS_FOR_OWN_TEXT = 4096
"""With less room than these, `vocabulary: auto` is likely to find that too much is lost."""
ROOM = 1.01
"""For what a config does not tell of the matrices."""


def check_limits(plan: JobPlan, route: Route = DIRECT) -> None:
    """Only what is sure is refused here. The stage `accept` knows the model's true matrices."""
    recipe = plan.job.recipe
    if not recipe.max_size and not recipe.bits_per_weight:
        return
    sizes = _with_fewest_tokens(plan, route)
    try:
        if recipe.bits_per_weight and recipe.bits_per_weight < _fewest_bits(sizes):
            sizes.check_bits(recipe)
        if recipe.max_size and recipe.max_size < _surely_mb(sizes):
            raise _too_small(plan.checkpoint, recipe, route)
    except UnmetLimit as unmet:
        raise with_command(plan, unmet) from None


def limit_warnings(plan: JobPlan) -> list[str]:
    """For an 8-bit recipe whose `max_size` is nearer to the 4-bit size than to its own."""
    recipe = plan.job.recipe
    if recipe.budget != "8bit" or recipe.bits != 8 or not recipe.max_size:
        return []
    sizes = _with_fewest_tokens(plan, DIRECT)
    if 2 * recipe.max_size >= sizes.download_mb(sizes.narrowest) + sizes.download_mb(sizes.widest):
        return []
    four_bits = nearest_built_in(recipe.but(bits=4)).name
    return [
        f"Within {recipe.max_size:g} MB, most of {recipe.name}'s layers get fewer than 8 bits, and "
        f"the 8bit budget may fail it. {four_bits} is made for that size."
    ]


def with_command(plan: JobPlan, unmet: UnmetLimit) -> InputError:
    """The refusal, ending in the command that meets the limit."""
    recipe = plan.job.recipe
    changes = dict(unmet.changes)
    if recipe.bits == 8 and unmet.at_fewest_bits:  # Such a file cannot pass the 8-bit gates.
        changes["base"] = nearest_built_in(recipe.but(bits=4)).name
    return InputError(f"{unmet} {command_of(plan.as_given, **changes)}")


def size_range(checkpoint: Checkpoint, recipe: Recipe) -> tuple[float, float]:
    """The least `max_size` that a quantised recipe is likely to meet, and its usual download."""
    route: Route = FALLBACK if recipe.route == FALLBACK else DIRECT
    is_auto = recipe.vocabulary == "auto"
    tokens = _enough_tokens(recipe) if is_auto else recipe.kept_tokens
    # With no limit, `auto` cuts only what costs next to nothing: little, but for a narrow text.
    usual = recipe.but(vocabulary=tokens) if tokens == TOKENS_FOR_OWN_TEXT else recipe
    usual_mb = recipe.max_size or download_mb(checkpoint, usual, route)
    sizes = size_model(checkpoint, recipe.but(max_size=usual_mb), route, tokens)
    if is_auto:  # Fewer tokens make up for an estimate that is too low.
        return sizes.download_mb(sizes.narrowest), usual_mb
    return _ample_mb(sizes), usual_mb


def _enough_tokens(recipe: Recipe) -> int:
    if recipe.calibration and not recipe.languages:
        return TOKENS_FOR_OWN_TEXT
    return TOKENS_FOR_A_LANGUAGE * max(1, len(recipe.languages))


def _with_fewest_tokens(plan: JobPlan, route: Route) -> SizeModel:
    recipe = plan.job.recipe
    tokens = FEWEST_TOKENS if recipe.vocabulary == "auto" else recipe.kept_tokens
    return size_model(plan.checkpoint, recipe, route, tokens)


def _fewest_bits(sizes: SizeModel) -> float:
    """Of any matrix in the blocks, with its scales."""
    narrowest = sizes.narrowest
    each = (narrowest[unit.first.name].bits_per_weight(unit.width) for unit in sizes.units)
    return min(each, default=0)


def _surely_mb(sizes: SizeModel) -> float:
    """The least download, without the graph and the norms, which are too rough a guess."""
    return sizes.download_mb(sizes.narrowest) - sizes.sizes_mb(sizes.narrowest)[REST]


def _ample_mb(sizes: SizeModel) -> float:
    """A limit that the true matrices will meet."""
    rest = sizes.sizes_mb(sizes.narrowest)[REST]
    return rounded_up(ROOM * sizes.download_mb(sizes.narrowest) + rest)


def _too_small(checkpoint: Checkpoint, recipe: Recipe, route: Route) -> UnmetLimit:
    enough = _enough_tokens(recipe)
    tokens = enough if recipe.vocabulary == "auto" else recipe.kept_tokens
    sizes = size_model(checkpoint, recipe, route, tokens)
    fault = sizes.too_small(recipe, about=True)
    if (
        recipe.vocabulary != "auto"
        and not checkpoint.encoding
        and tokenizer_file(checkpoint).trimmable
    ):
        room = tokens_that_fit(checkpoint, recipe, route)
        if room >= enough:
            return UnmetLimit(f"{fault} Keep fewer tokens:", {"vocabulary": "auto"}, True)
        if room >= TOKENS_FOR_OWN_TEXT:
            fault += (
                f" There is room for {room:,} tokens, which may serve a narrow task: add "
                "`--vocabulary auto`, with its training rows as `--calibration`."
            )
    return UnmetLimit(f"{fault} Allow more:", {"max_size": _ample_mb(sizes)}, True)
