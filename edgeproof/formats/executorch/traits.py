from collections.abc import Mapping

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.config.recipe import ExecutorchRecipe, Recipe
from edgeproof.formats.remedies import rotation, whole_head
from edgeproof.formats.traits import Traits, with_default_bits
from edgeproof.quantize.inventory import Inventory
from edgeproof.quantize.layout import Layout, Pace, Scheme, Seconds
from edgeproof.quantize.pace import seconds_of, total
from edgeproof.records.manifest import FALLBACK, Manifest, Route

CONSTANTS_CHECK = "its constants outlive loading in ExecuTorch before 1.6"
ROWS_8 = Layout(bits=8)
ROWS_4 = Layout(bits=4)
GROUPS_4 = Layout(bits=4, groups=(32,), scale_type="bfloat16")
SECONDS = {
    ROWS_4: Seconds(prefill=1, decode=1),
    GROUPS_4: Seconds(prefill=2, decode=1.8),
    ROWS_8: Seconds(prefill=1.2, decode=1.95),
}
"""Between what x86 cores take with VNNI and without."""
TIME_SHARE = 0.84
"""Of the time of groups throughout, which other exporters write. Less would cost much KL."""


class Executorch(Traits):
    name = package = library = "executorch"
    pattern = "*.pte"
    needs = ("executorch", "pytorch-tokenizers")
    oldest: Mapping[str, str] = {"executorch": "1.4.0"}
    side_files = (*Traits.side_files, "tokenizer.model")
    declares_context = True
    has_fallback = True
    remedies = (rotation, *Traits.remedies, whole_head)

    def known_fault(self, manifest: Manifest) -> str | None:
        """That check came with the writer that mended the fault."""
        if any(check.name == CONSTANTS_CHECK for check in manifest.checks):
            return None
        return "is a .pte from edgeproof 0.1.0, which crashes or gives NaN on phones"

    def refusal_of_encoder(self, checkpoint: Checkpoint, recipe: Recipe) -> str | None:
        if checkpoint.text_config()["model_type"] == "deberta-v2":
            return "XNNPACK has no operator that gathers DeBERTa's scores by distance"
        return None

    def encoder_scheme(self, recipe: Recipe, family: str) -> Scheme:
        scheme = _of_any_model(recipe)
        return scheme.but(
            tables=scheme.other_tables,
            smoothed="awq" in recipe.methods and not scheme.rotated,
            default_mb=with_default_bits,
        )

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        scheme = _of_any_model(recipe)
        scheme = scheme.but(rotated_head=scheme.rotated or "awq" in recipe.methods)
        if route == FALLBACK:  # A tied table shares its integers with the head, and not its scales.
            return scheme.but(other_tables=(), bytes_per_token=4, bytes_per_node=2000)
        if recipe.bits == 4 and scheme.rotated and not recipe.group_size:
            scheme = _with_rows(scheme, recipe)
        if recipe.of(ExecutorchRecipe).head_bits == 4:
            # One scale a row takes half the time, and is close enough once outliers are spread.
            return scheme.but(two_stage_head=ROWS_4 if scheme.rotated else GROUPS_4)
        return scheme


def _of_any_model(recipe: Recipe) -> Scheme:
    scheme = Scheme(
        blocks=(ROWS_8,),
        tables=(ROWS_8,),
        other_tables=(ROWS_8,),
        allocates_other_tables=recipe.bits == 8,
        for_grids=(GROUPS_4,),
        fused=False,
        rotated="rotate" in recipe.methods,
        int8_activations=True,
        bytes_per_node=1500,
    )
    if not recipe.mixes_bits:
        return scheme
    size = recipe.group_size or 32
    four = ROWS_4 if size == "row" else GROUPS_4.but(groups=(size,))
    return scheme.but(blocks=(four, ROWS_8), other_tables=(GROUPS_4, ROWS_8))


def _with_rows(scheme: Scheme, recipe: Recipe) -> Scheme:
    """Once outliers are spread, a matrix may have one scale a row: faster, smaller and coarser."""
    mixed = scheme.but(blocks=(ROWS_4, *scheme.blocks))
    if not (recipe.max_size or recipe.min_size or recipe.max_kl or recipe.bits_per_weight):
        return mixed.but(pace=pace_of)
    # It loses little on the text that it is fitted to, and the bytes may do more good as tokens.
    weighs_own_text = recipe.vocabulary == "auto" and recipe.calibration and recipe.max_size
    return mixed if weighs_own_text else scheme


def pace_of(inventory: Inventory, half_head: bool, mb: float) -> Pace:
    products = (*inventory.blocks, inventory.head)
    grouped = total([seconds_of(matrix, SECONDS[GROUPS_4]) for matrix in products])
    return Pace(SECONDS, Seconds(*(TIME_SHARE * seconds for seconds in grouped)))
