"""GGUF files, written through llama.cpp's converter and checked in its runtime."""

from functools import partial
from pathlib import Path

from torch import Tensor

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import GgufRecipe, Recipe
from edgeproof.formats.gguf import runtime
from edgeproof.formats.gguf.blocks import Q4_0, Q5_0, Q6_K, Q8_0
from edgeproof.formats.gguf.refusals import refuse_unfit
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.sizes import NODE_BYTES, TOKEN_BYTES, q4_k_m_mb
from edgeproof.formats.gguf.writer import Stored, write_file
from edgeproof.formats.interface import Export
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.store import EMBEDDING, Weights


def accept(graph: Graph, tokenizer: Tokenizer, recipe: Recipe) -> None:
    refuse_unfit(tokenizer)


def scheme(recipe: Recipe) -> Scheme:
    wide = Scheme(
        low=Q8_0,
        high=Q8_0,
        fused=False,
        table=Q8_0,
        half_head=recipe.of(GgufRecipe).head_bits == 16,
        int8_activations=True,
        activation_group=32,
        bytes_per_node=NODE_BYTES,
        bytes_per_token=TOKEN_BYTES,
    )
    if recipe.bits == 8:
        return wide
    return wide.but(
        low=Q4_0,
        between=(Q5_0, Q6_K),
        smaller_tables=(Q4_0, Q5_0, Q6_K),
        lookup=Q4_0,
        usual_mb=partial(q4_k_m_mb, half_head=wide.half_head),
    )


def write(export: Export, folder: Path) -> None:
    graph, weights, model = export.graph, export.weights, export.model
    names = {node.weight: node.name for node in graph.tables} | {graph.embedding.weight: EMBEDDING}
    # A tied head stands for the table, and a layer's first use for its later ones.
    names |= {node.weight: node.name for node in reversed(graph.linears)}
    saved = model.state_dict()
    tensors = {
        key: partial(model.get_buffer, key) for key, _ in model.named_buffers() if key in saved
    }
    integers = {}
    for key, parameter in model.named_parameters():
        transposed = saved[key].data_ptr() != parameter.data_ptr()  # GPT-2's are saved so.
        tensors[key] = partial(_floats, weights, key, transposed)
        if key in names:
            integers[key] = Stored(partial(weights.matrix, names[key]), transposed)
    write_file(export, tensors, integers, folder)


def _floats(weights: Weights, name: str, transposed: bool) -> Tensor:
    return weights.tensor(name).T if transposed else weights.tensor(name)


load = GgufRunner
check_runtime = runtime.check_runtime
