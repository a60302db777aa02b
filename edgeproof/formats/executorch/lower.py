"""A graph and its weights as a `.pte` with the signature that ExecuTorch's LLM runners call.

`forward(tokens[1, S], positions[S]) -> logits[1, 1, V]` takes any S up to the context. It loops
over chunks inside the program, so scratch memory does not grow with S, and a sliding layer never
reads more than its window and one chunk.
"""

import tempfile
from pathlib import Path

import torch

from edgeproof.formats.executorch.assembler import Assembler
from edgeproof.formats.executorch.attention import attend
from edgeproof.formats.executorch.blocks import Blocks, rotation_tables
from edgeproof.formats.executorch.container import Container, Table
from edgeproof.formats.executorch.ring import Chunk, Ring
from edgeproof.formats.executorch.runner import RING_FACT
from edgeproof.formats.executorch.table import embed, rescore
from edgeproof.formats.interface import Export
from edgeproof.graph.nodes import Attention, Graph
from edgeproof.quantize.store import REMAINDER, Weights


def write_model(export: Export, path: Path) -> None:
    tokenizer, recipe = export.tokenizer, export.recipe
    sizes, ids = (export.context, recipe.prefill_chunk), (tokenizer.bos_id, tokenizer.stop_ids)
    write_pte(path, export.graph, export.weights, *sizes, *ids, recipe.ring_cache)


def write_pte(
    path: Path,
    graph: Graph,
    weights: Weights,
    context: int,
    most: int,
    bos_id: int | None,
    stop_ids: list[int],
    ring_cache: bool = False,
) -> None:
    """`most` tokens go through the layers at once."""
    facts: dict[str, list[int]] = {
        "get_max_seq_len": [context],
        "get_max_context_len": [context],
        "get_vocab_size": [graph.vocabulary],
        "get_bos_id": [] if bos_id is None else [bos_id],
        "get_eos_id": stop_ids[:1],
        "get_eos_ids": stop_ids,
        "use_kv_cache": [True],
        "use_sdpa_with_kv_cache": [True],
        "enable_dynamic_shape": [True],
        RING_FACT: graph.windows(context)[:1] if ring_cache else [],
    }
    with (
        tempfile.TemporaryFile(dir=path.parent) as constants,
        tempfile.TemporaryFile(dir=path.parent) as others,
    ):
        container = Container(constants, others)
        methods = [_forward(container, graph, weights, context, min(most, context), not ring_cache)]
        for name, answer in facts.items():
            if answer:
                method = Assembler(name, container)
                methods.append(method.finish([], [method.value(each) for each in answer]))
        container.write(path, methods)


def _forward(
    container: Container, graph: Graph, weights: Weights, context: int, most: int, history: bool
) -> Table:
    m = Assembler("forward", container)
    tokens = m.tensor(1, context, dtype=torch.int64, kept=True)
    positions = m.tensor(context, dtype=torch.int64, kept=True)
    total = m.number("aten::sym_size.int", tokens, 1)
    opening = m.call(
        "slice_copy.Tensor_out", positions, 0, 0, 1, 1, out=m.tensor(1, dtype=torch.int64)
    )
    first = m.number("aten::_local_scalar_dense", opening)
    done = m.number("add", 0, 0)

    loop = len(m.instructions)
    count = m.number("sym_min", m.number("sub", total, done), most)
    start = m.number("add", first, done)
    end, upto = m.number("add", start, count), m.number("add", done, count)
    fed = m.call(
        "slice_copy.Tensor_out", tokens, 1, done, upto, 1, out=m.tensor(1, most, dtype=torch.int64)
    )
    ordinals = m.call("arange.start_out", start, end, 1, out=m.tensor(most))
    reached = m.value(0)  # Numbers, like kept tensors, last from one call to the next.
    chunk = Chunk(start, count, end, ordinals, reached)
    tables = [rotation_tables(m, rotation, chunk.positions, count) for rotation in graph.rotations]
    kinds = sorted({(node.reach(context), node.cap is not None) for node in graph.attentions})
    rings = {
        (reach, capped): Ring(m, chunk, reach, context, capped, history) for reach, capped in kinds
    }
    m.number("add", 2 * context, 0, out=reached)  # A call that fails from here spoils the rings.

    blocks = Blocks(m, graph, weights, tables)
    values = {graph.embedding.name: embed(m, graph, weights, fed)}
    lowered = 1
    for index, node in enumerate(graph.nodes):
        if isinstance(node, Attention):
            blocks.lower(lowered, index, values)
            ring = rings[node.reach(context), node.cap is not None]
            values[node.name] = attend(ring, node, *(values[name] for name in node.inputs))
            lowered = index + 1
    m.number("add", end, 0, out=reached)
    m.number("add", upto, 0, out=done)
    m.jump_unless(m.number("ge", done, total), loop)

    last = m.number("sub", count, 1)
    for name in graph.live_at(lowered):
        row = m.tensor(1, 1, *values[name].shape[2:])
        values[name] = m.call("slice_copy.Tensor_out", values[name], 1, last, count, 1, out=row)
    if remainder := weights.matrix(REMAINDER):
        head, at = graph.head, graph.nodes.index(graph.head)
        blocks.lower(lowered, at, values)
        blocks.lower(at, lowered := at + 1, values)
        values[head.name] = rescore(m, values[head.name], values[head.inputs[0]], remainder)
    blocks.lower(lowered, len(graph.nodes), values)
    return m.finish([tokens, positions], [values[graph.nodes[-1].name]])
