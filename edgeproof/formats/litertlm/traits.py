from collections.abc import Mapping

from edgeproof.config.recipe import Recipe
from edgeproof.formats.litertlm.running.adapter import GPU, find_adapter
from edgeproof.formats.remedies import rotation
from edgeproof.formats.traits import Traits
from edgeproof.quantize.inventory import Inventory
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.records.manifest import Route

ROWS_8 = Layout(bits=8)
ROWS_4 = Layout(bits=4)
GROUPS_4 = Layout(bits=4, groups=(32,), scale_type="bfloat16")
NODE_BYTES = 1500
TOKEN_BYTES = 28
"""The compressed tokenizer, and the zero point that TFLite wants beside a row's scale."""


class Litertlm(Traits):
    name = package = "litertlm"
    library = "litert-lm"
    pattern = "*.litertlm"
    needs = ("litert-lm-api", "litert-lm-builder", "ai-edge-litert")
    side_files = ()
    programs = (GPU,)
    oldest: Mapping[str, str] = {"litert-lm": "0.20"}
    declares_context = True
    remedies = (rotation, *Traits.remedies)

    def missing_runtimes(self) -> set[str]:
        return set() if find_adapter() else {GPU.name}

    def loaded_bytes(self, bits: int) -> float:
        return 2 * bits / 8  # Layers are packed, beside the mapped file.

    def scheme(self, recipe: Recipe, route: Route) -> Scheme:
        rotated = "rotate" in recipe.methods
        layouts = _layouts(recipe, rotated)
        return Scheme(
            blocks=layouts,
            tables=layouts,
            other_tables=(GROUPS_4, ROWS_8) if recipe.mixes_bits else layouts,
            allocates_other_tables=recipe.bits == 8,
            for_grids=(GROUPS_4,),
            fused=False,
            rotated=rotated,
            rotated_head=rotated or "awq" in recipe.methods,
            int8_activations=True,
            bytes_per_node=NODE_BYTES,
            bytes_per_token=TOKEN_BYTES,
            default_mb=all_in_groups_mb,
        )


def _layouts(recipe: Recipe, rotated: bool) -> tuple[Layout, ...]:
    if not recipe.mixes_bits:
        return (ROWS_8,)
    if recipe.group_size == "row":
        return (ROWS_4, ROWS_8)
    if recipe.group_size:
        return (GROUPS_4.but(groups=(recipe.group_size,)), ROWS_8)
    # Once outliers are spread, one scale a row is close enough for many layers.
    return (ROWS_4, GROUPS_4, ROWS_8) if rotated else (GROUPS_4, ROWS_8)


def all_in_groups_mb(inventory: Inventory, half_head: bool) -> float:
    """A little under the size of Google's 4-bit file, which has all matrices in groups of 32."""
    matrices = (*inventory.blocks, *inventory.unquantized, *inventory.tables)
    bits = GROUPS_4.bits_per_weight(GROUPS_4.groups[0]) * sum(matrix.size for matrix in matrices)
    return (bits / 8 + TOKEN_BYTES * inventory.vocabulary) / 1e6
