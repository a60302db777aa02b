"""The stages that take an exported model to a format's files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgeproof import formats
from edgeproof.checkpoint.device import on_device
from edgeproof.checkpoint.stop_strings import refuse_stop_strings
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.data.task import task_tools
from edgeproof.errors import InputError
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.formats.interface import About, Export
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.goal import Goal
from edgeproof.quantize.head import mend_head, sample_tokens
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.size import SizeModel
from edgeproof.quantize.store import Weights
from edgeproof.records.evidence import Evidence
from edgeproof.records.manifest import DIRECT
from edgeproof.stages.records import GRAPH, LOWERING_EVIDENCE, QUANTIZATION, SIDECARS, StageInput
from edgeproof.stages.route import choose_route, trace_error_in
from edgeproof.stages.steps.calibrate import read_calibration
from edgeproof.stages.steps.source import load


def accept(given: StageInput, folder: Path) -> None:
    """Refuse a model that does not fit its recipe, before minutes of calibration."""
    export = _export(given, given.inputs["export"] / SIDECARS, folder)
    recipe = export.recipe
    traits = formats.FORMATS[recipe.format]
    target = formats.get(recipe.format)
    if not traits.serves_chats:
        refuse_stop_strings(given.plan.checkpoint.name, export.tokenizer)
    with _refusing(given):
        target.accept(export)
    if recipe.quantized:
        SizeModel(target.network(export).inventory, export.scheme).check(recipe)


def quantize(given: StageInput, folder: Path) -> None:
    export = _export(given, given.inputs["export"] / SIDECARS, folder)
    network = formats.get(export.recipe.format).network(export)
    rows = read_calibration(given)
    goal = Goal.of(export.recipe, given.plan.job.gates)
    with on_device(export.model, given.plan.job.device):
        sample = sample_tokens(export.tokenizer, export.context)
        head_note = mend_head(network, export.recipe, goal, sample)
        record = quantize_model(network, export.recipe, rows, goal)
    note = " ".join(filter(None, (head_note, record.note)))
    record.but(note=note or None).write(folder / QUANTIZATION)


def lower(given: StageInput, folder: Path) -> None:
    shutil.copytree(given.inputs["export"] / SIDECARS, folder, dirs_exist_ok=True)
    export = _export(given, folder, given.inputs.get("quantize", given.inputs["export"]))
    with _refusing(given):
        warnings = formats.get(export.recipe.format).write(export, folder)
    if warnings:
        Evidence(warnings=tuple(warnings)).write(folder / LOWERING_EVIDENCE)


def _export(given: StageInput, sidecars: Path, integers: Path) -> Export:
    """`sidecars` has the config and the tokenizer, and `integers` what the quantiser stores."""
    plan = given.plan
    exported = given.inputs["export"]
    route = choose_route(plan.job.recipe, trace_error_in(exported))
    model = load(given)
    return Export(
        traced=Graph.read(exported / GRAPH) if route == DIRECT else None,
        weights=Weights(model.get_parameter, integers),
        model=model,
        tokenizer=Tokenizer(sidecars),
        recipe=plan.job.recipe,
        context=plan.context,
        name=plan.job.name,
        about=About(plan.credits, task_tools(plan.job.task_file)),
    )


@contextmanager
def _refusing(given: StageInput) -> Iterator[None]:
    """Tell the user why the model has no graph, and why it cannot go without one."""
    try:
        yield
    except Unexportable as error:
        trace_error = trace_error_in(given.inputs["export"]) or ""
        refusal = f"{given.plan.checkpoint.name} cannot take the fallback route: {error}."
        raise InputError(f"{trace_error} {refusal}".strip()) from None
