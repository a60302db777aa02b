"""A graph and its weights as a `.pte` with the methods that ExecuTorch's LLM runners call."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from edgeproof.config.recipe import ExecutorchRecipe
from edgeproof.formats.executorch.running.runner import RING_FACT
from edgeproof.formats.executorch.writing.assembler import Assembler
from edgeproof.formats.executorch.writing.container import Container, Table
from edgeproof.formats.executorch.writing.forward import Forward
from edgeproof.formats.interface import Export
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.store import Weights


def write_model(export: Export, path: Path) -> None:
    tokenizer = export.tokenizer
    recipe = export.recipe.of(ExecutorchRecipe)
    sizes = (export.context, recipe.prefill_chunk)
    ids = (tokenizer.bos_id, tokenizer.stop_ids)
    cache = recipe.ring_cache, recipe.cache_bits
    write_pte(path, export.graph, export.weights, *sizes, *ids, *cache)


def write_pte(
    path: Path,
    graph: Graph,
    weights: Weights,
    context: int,
    most: int,
    bos_id: int | None,
    stop_ids: list[int],
    ring_cache: bool = False,
    cache_bits: int = 32,
) -> None:
    """`most` tokens go through the layers at once."""

    def forward(container: Container) -> Table:
        m = Assembler("forward", container)
        return Forward(m, graph, weights, context, not ring_cache, cache_bits).method(most)

    ring = graph.windows(context)[:1] if ring_cache else []
    write_program(path, forward, graph.vocabulary, context, bos_id, stop_ids, ring)


def write_program(
    path: Path,
    forward: Callable[[Container], Table],
    vocabulary: int,
    context: int,
    bos_id: int | None,
    stop_ids: list[int],
    ring: Sequence[int] = (),
) -> None:
    facts: dict[str, Sequence[int]] = {
        "get_max_seq_len": [context],
        "get_max_context_len": [context],
        "get_vocab_size": [vocabulary],
        "get_bos_id": [] if bos_id is None else [bos_id],
        "get_eos_id": stop_ids[:1],
        "get_eos_ids": stop_ids,
        "use_kv_cache": [True],
        "use_sdpa_with_kv_cache": [True],
        "enable_dynamic_shape": [True],
        RING_FACT: ring,
    }
    write_methods(path, forward, facts)


def write_methods(
    path: Path, forward: Callable[[Container], Table], facts: Mapping[str, Sequence[int | str]]
) -> None:
    """Each fact that has an answer is a method too."""
    with (
        tempfile.TemporaryFile(dir=path.parent) as constants,
        tempfile.TemporaryFile(dir=path.parent) as others,
    ):
        container = Container(constants, others)
        methods = [forward(container)]
        for name, answer in facts.items():
            if answer:
                method = Assembler(name, container)
                methods.append(method.finish([], [method.value(each) for each in answer]))
        container.write(path, methods)
