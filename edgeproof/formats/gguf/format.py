"""GGUF files, written through llama.cpp's converter and checked in its runtime."""

from functools import partial
from pathlib import Path

from torch import Tensor

from edgeproof.formats.gguf import fallback, runtime
from edgeproof.formats.gguf.refusals import refuse_lost_window, refuse_unfit
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.tokenizer import HeldTokenizer
from edgeproof.formats.gguf.writer import Stored, write_file
from edgeproof.formats.interface import Export, graph_network
from edgeproof.quantize.network import Network
from edgeproof.quantize.store import EMBEDDING, Weights


def accept(export: Export) -> None:
    refuse_unfit(export.tokenizer)
    if export.window:
        refuse_lost_window(export.tokenizer, export.window)
    if not export.is_direct:
        fallback.accept(export)


def network(export: Export) -> Network:
    return graph_network(export) if export.is_direct else fallback.network(export)


def write(export: Export, folder: Path) -> list[str]:
    if export.is_direct:
        _write_direct(export, folder)
    else:
        fallback.write(export, folder)
    return []


def _write_direct(export: Export, folder: Path) -> None:
    graph = export.graph
    model = export.model
    stored_as = {node.weight: node.name for node in graph.tables}
    stored_as[graph.embedding.weight] = EMBEDDING
    # A tied head stands for the table, and a layer's first use for its later ones.
    stored_as |= {node.weight: node.name for node in reversed(graph.linears)}
    saved = model.state_dict()
    tensors = {
        key: partial(model.get_buffer, key) for key, _ in model.named_buffers() if key in saved
    }
    integers = {}
    for key, parameter in model.named_parameters():
        transposed = saved[key].data_ptr() != parameter.data_ptr()  # GPT-2's are saved so.
        tensors[key] = partial(_as_saved, export.weights, key, transposed)
        if key in stored_as:
            integers[key] = Stored(partial(export.weights.matrix, stored_as[key]), transposed)
    write_file(export, tensors, integers, folder)


def _as_saved(weights: Weights, name: str, transposed: bool) -> Tensor:
    return weights.tensor(name).T if transposed else weights.tensor(name)


load = GgufRunner
load_tokenizer = HeldTokenizer
check_runtime = runtime.check_runtime
