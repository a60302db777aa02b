"""What the engine keeps for a model between steps, and how it is told of that."""

from typing import Any

from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata, StateBuffer

from edgeproof.formats.litertlm.writing.attention import POSITION_AXIS
from edgeproof.graph import nodes as n

KINDS = {n.Attention: "kv", n.Convolve: "c", n.DeltaRule: "r"}


def state_names(graph: n.Graph) -> dict[n.Mixer, list[str]]:
    """The names that the engine knows states by, for each node that writes one."""
    names = {}
    for index, node in enumerate(graph.mixers):
        if not isinstance(node, n.Attention) or graph.cache_owner(node) is node:
            names[node] = [f"kv_cache_{kind}_{index}" for kind in KINDS[type(node)]]
    return names


def can_go_back(graph: n.Graph) -> bool:
    """The engine goes back by giving an earlier position, and restores no other state."""
    return len(graph.attentions) == len(graph.mixers)


def executor_metadata(graph: n.Graph, capacity: int) -> bytes:
    metadata = ExecutorMetadata()
    executor = metadata.llm_executor_metadata
    for node, names in state_names(graph).items():
        if isinstance(node, n.Attention):
            kinds = (StateBuffer.TYPE_GLOBAL_KEY_CACHE, StateBuffer.TYPE_GLOBAL_VALUE_CACHE)
            for name, kind in zip(names, kinds, strict=True):
                cache = _state(name, kind)
                cache.sequence_axis = POSITION_AXIS
                cache.maximum_sequence_length = capacity
                executor.state_buffers.append(cache)
        else:
            executor.state_buffers.append(_state(names[0], StateBuffer.TYPE_LINEAR_ATTENTION))
    executor.max_history_size = capacity if can_go_back(graph) else 0
    return bytes(metadata.SerializeToString())


def _state(name: str, kind: int) -> Any:
    return StateBuffer(
        prefill_input_name=name,
        prefill_output_name=name,
        decode_input_name=name,
        decode_output_name=name,
        type=kind,
    )
