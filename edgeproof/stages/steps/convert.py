"""The stages that take an exported model to a format's files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgeproof import formats
from edgeproof.checkpoint.device import on_device
from edgeproof.checkpoint.load import window_of
from edgeproof.checkpoint.stop_strings import refuse_stop_strings
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.data.task import task_tools
from edgeproof.errors import InputError
from edgeproof.formats.fallback import FallbackExport, fallback_route
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.formats.interface import About, Export
from edgeproof.graph.nodes import Graph
from edgeproof.process.count import counter
from edgeproof.quantize.allocation import Allocation
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.store import Weights
from edgeproof.records.manifest import DIRECT
from edgeproof.stages.records import QUANTIZATION, SIDECARS, StageInput
from edgeproof.stages.route import GRAPH, choose_route, trace_error_in
from edgeproof.stages.steps.calibrate import read_calibration
from edgeproof.stages.steps.source import load


def accept(given: StageInput, folder: Path) -> None:
    """Refuse a model that does not fit its recipe, before minutes of calibration."""
    recipe = given.plan.job.recipe
    exported = given.inputs["export"]
    traits = formats.FORMATS[recipe.format]
    target = formats.get(recipe.format)
    tokenizer = Tokenizer(exported / SIDECARS)
    if not traits.serves_chats:
        refuse_stop_strings(given.plan.checkpoint.name, tokenizer)
    if _is_direct(given):
        graph = Graph.read(exported / GRAPH)
        target.accept(graph, tokenizer, recipe)
        window = next(iter(graph.windows(given.plan.context)), None)
        if recipe.quantized:
            Allocation(graph, target.scheme(recipe)).ceiling(recipe)
    else:
        source = _fallback(given, exported / SIDECARS, exported)
        window = window_of(source.model.config, given.plan.context)
        with _refusing(given):
            fallback_route(recipe.format).accept(source)
    if window:
        traits.check_window(tokenizer, window)


def quantize(given: StageInput, folder: Path) -> None:
    recipe = given.plan.job.recipe
    rows = read_calibration(given)
    if not _is_direct(given):
        source = _fallback(given, given.inputs["export"] / SIDECARS, folder)
        with _refusing(given):
            record = fallback_route(recipe.format).quantize(source, rows)
        if record:
            record.write(folder / QUANTIZATION)
        return
    graph = Graph.read(given.inputs["export"] / GRAPH)
    model = load(given)
    scheme = formats.get(recipe.format).scheme(recipe)
    with on_device(model, given.plan.job.device):
        weights = Weights(model.get_parameter, folder)
        record = quantize_model(graph, weights, scheme, recipe, rows, counter(folder))
    record.write(folder / QUANTIZATION)


def lower(given: StageInput, folder: Path) -> None:
    recipe = given.plan.job.recipe
    integers = given.inputs.get("quantize", given.inputs["export"])
    shutil.copytree(given.inputs["export"] / SIDECARS, folder, dirs_exist_ok=True)
    if not _is_direct(given):
        with _refusing(given):
            fallback_route(recipe.format).write(_fallback(given, folder, integers), folder)
        return
    model = load(given)
    exported = Export(
        graph=Graph.read(given.inputs["export"] / GRAPH),
        weights=Weights(model.get_parameter, integers),
        model=model,
        tokenizer=Tokenizer(folder),
        recipe=recipe,
        context=given.plan.context,
        name=given.plan.job.name,
        about=_about(given),
    )
    formats.get(recipe.format).write(exported, folder)


def _is_direct(given: StageInput) -> bool:
    return choose_route(given.plan.job.recipe, trace_error_in(given.inputs["export"])) == DIRECT


def _fallback(given: StageInput, sidecars: Path, integers: Path) -> FallbackExport:
    model = load(given)
    return FallbackExport(
        name=given.plan.job.name,
        model=model,
        weights=Weights(model.get_parameter, integers),
        tokenizer=Tokenizer(sidecars),
        recipe=given.plan.job.recipe,
        context=given.plan.context,
        about=_about(given),
    )


def _about(given: StageInput) -> About:
    return About(given.plan.credits, task_tools(given.plan.job.task_file))


@contextmanager
def _refusing(given: StageInput) -> Iterator[None]:
    """Tell the user why the model has no graph, and why it cannot go without one."""
    try:
        yield
    except Unexportable as error:
        trace_error = trace_error_in(given.inputs["export"]) or ""
        refusal = f"{given.plan.checkpoint.name} cannot take the fallback route: {error}."
        raise InputError(f"{trace_error} {refusal}".strip()) from None
