"""What a GGUF recipe may store, and the size and speed that it starts from."""

from functools import partial

from edgeproof.config.recipe import DEFAULT_MIXTURE, GgufRecipe
from edgeproof.formats.gguf.block_types import NAMES, Q3_K, Q8_0
from edgeproof.formats.gguf.mixtures import NODE_BYTES, TOKEN_BYTES, mixture_mb, pace_at
from edgeproof.quantize.layout import Scheme


def scheme_of(recipe: GgufRecipe) -> Scheme:
    limited = recipe.max_size or recipe.bits_per_weight or recipe.max_kl
    reaches_down = recipe.bits == 4 and (limited or recipe.mixture != DEFAULT_MIXTURE)
    mixed = tuple(layout for layout in NAMES if layout != Q3_K or reaches_down)
    layouts = mixed if recipe.mixes_bits else (Q8_0,)
    return Scheme(
        blocks=layouts,
        tables=layouts,
        other_tables=tuple(layout for layout in layouts if layout != Q3_K),
        allocates_other_tables=recipe.bits == 8,
        fused=False,
        half_head=recipe.head_bits == 16,
        head_mend="fp16",
        int8_activations=True,
        activation_group=32,
        unfit_type="float16",
        bytes_per_node=NODE_BYTES,
        bytes_per_token=TOKEN_BYTES,
        default_mb=partial(mixture_mb, recipe.mixture),
        pace=None if recipe.bits_per_weight else pace_at,
    )
