"""llama-quantize's mixtures, whose size a file fills by default, and whose speed it keeps."""

import re
from functools import cache
from typing import Any

from edgeproof_llama import gguf

from edgeproof.formats.gguf import block_types as types
from edgeproof.quantize.inventory import Inventory, Matrix
from edgeproof.quantize.layout import Layout, Pace, Seconds
from edgeproof.quantize.pace import seconds_of, total

BASES = {
    "Q3_K_M": types.Q3_K,
    "IQ4_XS": types.IQ4_XS,
    "Q4_K_M": types.Q4_K,
    "Q5_K_M": types.Q5_K,
    "Q6_K": types.Q6_K,
    "Q8_0": types.Q8_0,
}
"""Smallest first."""
FOR_OTHER_WIDTHS = {
    types.Q3_K: types.Q4_0,
    types.IQ4_XS: types.IQ4_NL,
    types.Q4_K: types.Q5_0,
    types.Q5_K: types.Q5_0,  # In truth Q5_1, which is a little larger.
    types.Q6_K: types.Q8_0,
}
NODE_BYTES = 100
TOKEN_BYTES = 66
"""A token with its merges, in the vocabularies that have the most."""
SAME_SIZE = 0.02
TIME_SHARE = 0.99
"""Of a mixture's time, since the types' speeds are rough."""


def mixture_mb(mixture: str, inventory: Inventory, half_head: bool) -> float:
    bits = 32.0 * inventory.floats
    for matrix, layout in _layouts(mixture, inventory).items():
        in_halves = (half_head and matrix.is_head) or not layout.fits(matrix.expert_width)
        bits += matrix.size * (16 if in_halves else layout.bits_per_weight(matrix.width))
    # The byte more lets a source that is on this mixture's grids keep them.
    other_bytes = TOKEN_BYTES * inventory.vocabulary + NODE_BYTES * inventory.nodes + 1
    return (bits / 8 + other_bytes) / 1e6


def pace_at(inventory: Inventory, half_head: bool, mb: float) -> Pace:
    """That of the mixture of this size, or of the slower of the two that it lies between."""
    sizes = {mixture: mixture_mb(mixture, inventory, half_head) for mixture in BASES}
    smaller = [each for each, size in sizes.items() if size <= mb * (1 + SAME_SIZE)]
    larger = [each for each, size in sizes.items() if size >= mb * (1 - SAME_SIZE)]
    times = [_seconds(each, inventory, half_head) for each in (*smaller[-1:], *larger[:1])]
    limit = Seconds(*(TIME_SHARE * max(kind) for kind in zip(*times, strict=True)))
    return Pace(types.SECONDS, limit)


def _seconds(mixture: str, inventory: Inventory, half_head: bool) -> Seconds:
    layouts = _layouts(mixture, inventory)
    quantized = [*inventory.blocks, *([] if half_head else [inventory.head])]
    return total([seconds_of(matrix, types.SECONDS[layouts[matrix]]) for matrix in quantized])


def _layouts(mixture: str, inventory: Inventory) -> dict[Matrix, Layout]:
    matrices = (*inventory.blocks, *inventory.unquantized, *inventory.tables)
    layers = 1 + max(matrix.layer or 0 for matrix in matrices)
    layouts = {}
    for matrix in matrices:
        layout = _layout_of(matrix, mixture, layers)
        fits = layout.fits(matrix.expert_width)
        layouts[matrix] = layout if fits else FOR_OTHER_WIDTHS.get(layout, layout)
    return layouts


def _layout_of(matrix: Matrix, mixture: str, layers: int) -> Layout:
    """More bits go to the head, and to some layers' values, outputs and down projections."""
    base = BASES[mixture]
    layer = matrix.layer
    if matrix.is_head and base != types.Q8_0:
        return types.Q6_K
    if layer is None:
        return base
    name = _names(layers).get_name(matrix.name) or matrix.name
    is_value = ".attn_v" in name
    is_down = bool(re.search(r"\.ffn_down|expert.*\.down|mlp\.output_linear", name))
    if mixture == "Q3_K_M" and (is_value or is_down or ".attn_output" in name):
        is_early = (is_value and layer < 2) or (is_down and layer < layers // 16)
        return types.Q5_K if is_early else types.Q4_K
    if mixture == "IQ4_XS" and is_value and 4 * matrix.rows <= matrix.width:
        return types.Q5_K
    if mixture in ("Q4_K_M", "Q5_K_M") and (is_value or is_down):
        in_first_or_last_eighth = layer < layers // 8 or layer >= 7 * layers // 8
        if in_first_or_last_eighth or (layer - layers // 8) % 3 == 2:
            return types.Q6_K
    return base


@cache
def _names(layers: int) -> Any:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
