"""llama.cpp's block types, and the size of its Q4_K_M, which a 4-bit file may fill by default."""

import re

from edgeproof_llama import gguf

from edgeproof.config.recipe import GgufRecipe
from edgeproof.quantize.inventory import Inventory, Matrix
from edgeproof.quantize.layout import Layout, Scheme

Q4_0 = Layout(bits=4, groups=(32,), scale_type="float16", signed=True)
Q5_0 = Q4_0.but(bits=5)
Q6_K = Q4_0.but(bits=6, groups=(16,), block=256)
Q8_0 = Q4_0.but(bits=8, signed=False)
TYPE_NAMES = {4: "Q4_0", 5: "Q5_0", 6: "Q6_K", 8: "Q8_0"}
BITS_PER_WEIGHT = {"Q4_K": 4.5, "Q5_0": 5.5, "Q6_K": 6.5625, "Q8_0": 8.5, "F16": 16}
NODE_BYTES = 100
TOKEN_BYTES = 66
"""A token with its merges, in the vocabularies that have the most."""


def scheme_of(recipe: GgufRecipe) -> Scheme:
    layouts = (Q4_0, Q5_0, Q6_K, Q8_0) if recipe.mixes_bits else (Q8_0,)
    return Scheme(
        blocks=layouts,
        tables=layouts,
        other_tables=layouts,
        allocates_other_tables=recipe.bits == 8,
        fused=False,
        half_head=recipe.head_bits == 16,
        head_mend="fp16",
        int8_activations=True,
        activation_group=32,
        unfit_type="float16",
        bytes_per_node=NODE_BYTES,
        bytes_per_token=TOKEN_BYTES,
        default_mb=q4_k_m_mb,
    )


def q4_k_m_mb(inventory: Inventory, half_head: bool) -> float:
    """The size of llama-quantize's Q4_K_M, or a little less, since norms are left out."""
    matrices = (*inventory.blocks, *inventory.unquantized, *inventory.tables)
    layers = 1 + max(matrix.layer or 0 for matrix in matrices)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    bits = 0.0
    for matrix in matrices:
        favoured = _is_favoured(matrix, names.get_name(matrix.name) or matrix.name, layers)
        if half_head and matrix.is_head:
            kind = "F16"
        elif matrix.expert_width % 256 == 0:
            kind = "Q6_K" if favoured else "Q4_K"
        else:  # The K types' blocks of 256 do not fit.
            kind = "Q8_0" if favoured else "Q5_0"
        bits += matrix.size * BITS_PER_WEIGHT[kind]
    return (bits / 8 + TOKEN_BYTES * inventory.vocabulary) / 1e6


def _is_favoured(matrix: Matrix, name: str, layers: int) -> bool:
    """Whether Q4_K_M gives it more bits: the head, and some layers' values and down projections."""
    if matrix.is_head:
        return True
    layer = matrix.layer
    if layer is None or not re.search(r"\.(attn_v|ffn_down)|expert.*\.down", name):
        return False
    in_first_or_last_eighth = layer < layers // 8 or layer >= 7 * layers // 8
    return in_first_or_last_eighth or (layer - layers // 8) % 3 == 2
