"""The stages that trace a model into a graph, or say why it has none."""

from pathlib import Path

from transformers import PreTrainedModel

from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checkpoint.stand_in import stand_in
from edgeproof.graph.trace import Inexpressible, trace
from edgeproof.stages.records import GRAPH, SIDECARS, TRACE_ERROR, JobPlan, StageInput
from edgeproof.stages.steps.source import checkpoint_of, load_checked


def export(given: StageInput, folder: Path) -> None:
    model = load_checked(given)
    _trace(given.plan, model, folder)
    write_sidecars(checkpoint_of(given), model, folder / SIDECARS)


def trace_stand_in(given: StageInput, folder: Path) -> None:
    """Write what `export` will find, from the config alone."""
    plan = given.plan
    _trace(plan, stand_in(plan.checkpoint, plan.context), folder)


def _trace(plan: JobPlan, model: PreTrainedModel, folder: Path) -> None:
    try:
        trace(plan.checkpoint.name, model, plan.context).write(folder / GRAPH)
    except Inexpressible as error:
        (folder / TRACE_ERROR).write_text(str(error), encoding="utf-8")
