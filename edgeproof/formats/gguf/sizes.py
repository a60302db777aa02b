"""How large llama-quantize's Q4_K_M would be, which is what a 4-bit file may fill by default."""

import re
from collections.abc import Container

from edgeproof_llama import gguf

from edgeproof.graph.nodes import Graph

NODE_BYTES = 100
TOKEN_BYTES = 66
"""A token with its merges, in the vocabularies that have the most."""


def head_of(names: Container[str]) -> str:
    return "output.weight" if "output.weight" in names else "token_embd.weight"


def q4_k_m_bits(matrices: dict[str, tuple[int, int]], half_head: bool = False) -> float:
    """Of matrices given as rows and width, by their names in a file."""
    layers = [int(found[1]) for name in matrices if (found := re.match(r"blk\.(\d+)", name))]
    head, count, bits = head_of(matrices), 1 + max(layers, default=0), 0.0
    for name, (rows, width) in matrices.items():
        favoured = re.match(r"blk\.(\d+)\.(attn_v|ffn_down)", name)
        more = name == head or bool(favoured and _more(int(favoured[1]), count))
        # Q4_K and Q6_K fall back to Q5_0 and Q8_0 where their blocks of 256 do not fit.
        each = ((5.5, 8.5) if width % 256 else (4.5, 6.5625))[more]
        bits += rows * width * (16 if half_head and name == head else each)
    return bits


def q4_k_m_mb(graph: Graph, half_head: bool) -> float:
    """A little less, since its norms are left out."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(graph.linears))
    matrices = {}
    for node in graph.linears:
        name = "output.weight" if node is graph.head else names.get_name(node.name) or node.name
        matrices[name] = (node.shape[0], graph.input_shape(node)[-1])
    for table in graph.tables:
        if table.weight != graph.head.weight:
            matrices[table.name] = (table.rows, table.shape[0])
    return (q4_k_m_bits(matrices, half_head) / 8 + TOKEN_BYTES * graph.vocabulary) / 1e6


def _more(layer: int, count: int) -> bool:
    """The first and last eighth of the layers, and every third between them."""
    return layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2
