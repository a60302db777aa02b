"""A `.pt2` by the second route: transformers' own forward pass, as `torch.export` records it."""

from pathlib import Path

from torch import Tensor
from torch.export import ExportedProgram

from edgeproof.formats.fallback import FallbackExport
from edgeproof.formats.fallback.layers import make_plain
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.formats.fallback.step import Step
from edgeproof.formats.pt2.format import save


def accept(source: FallbackExport) -> None:
    _exported(source)


def quantize(source: FallbackExport, rows: Tensor | None) -> None:
    """pt2 programs are not quantised."""


def write(source: FallbackExport, folder: Path) -> None:
    facts = {"context": source.context, "stop_ids": source.tokenizer.stop_ids}
    save(_exported(source), facts, folder)


def _exported(source: FallbackExport) -> ExportedProgram:
    make_plain(source.model)
    step = Step(source.model.float(), source.context)
    if step.state_size:
        raise Unexportable(
            f"layer {min(step.layers.states())} has a state that is recorded for one token at a "
            "time, and a pt2 program has no loop. Use an ExecuTorch recipe"
        )
    step.confirm()
    return step.export(source.context, positions=True)
