"""A `.pt2` by the fallback route: transformers' own forward pass, as `torch.export` records it."""

from torch.export import ExportedProgram

from edgeproof.formats.fallback.cached_model import CachedModel
from edgeproof.formats.fallback.layers import make_plain
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.formats.interface import Export


def exported_program(export: Export) -> ExportedProgram:
    make_plain(export.model)
    cached = CachedModel(export.model.float(), export.context)
    if cached.state_size:
        raise Unexportable(
            f"layer {min(cached.cache.states())} has a state that is recorded for one token at a "
            "time, and a pt2 program has no loop. Use an ExecuTorch recipe"
        )
    cached.confirm()
    return cached.export(export.context, positions=True)
