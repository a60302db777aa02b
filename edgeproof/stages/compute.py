"""What each stage does, inside its child process."""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

# Loaded before the fork, since every model's own module starts by importing what this one does.
from transformers.models.llama import modeling_llama  # noqa: F401

from edgeproof import formats
from edgeproof.checkpoint.device import check_device, on_device
from edgeproof.checkpoint.load import check_finite, load_model, window_of
from edgeproof.checkpoint.sidecars import write_sidecars, write_tokenizer
from edgeproof.checkpoint.stand_in import stand_in
from edgeproof.checkpoint.stop_strings import refuse_stop_strings
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.answering import answer, answer_in_batches
from edgeproof.checks.evaluation import check_evaluation
from edgeproof.checks.generation import check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.parity import check_parity
from edgeproof.checks.reference import Reference, write_reference
from edgeproof.checks.tokenizer import check_tokenizer
from edgeproof.data.questions import questions
from edgeproof.data.task import task_tools
from edgeproof.data.templates import check_chats
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.fallback import FallbackExport, fallback_route
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.formats.interface import About, Export, Subject
from edgeproof.graph.nodes import Graph
from edgeproof.graph.trace import Inexpressible, trace
from edgeproof.process.count import counter
from edgeproof.quantize.allocation import Allocation
from edgeproof.quantize.calibration import calibration_rows
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.store import Weights
from edgeproof.records.base import fingerprint
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.records.task import ANSWERS
from edgeproof.stages.execute import StageInput
from edgeproof.stages.package import EVIDENCE, QUANTIZATION
from edgeproof.stages.plan import GATES, check_context
from edgeproof.stages.route import OBSTACLE, choose_route, obstacle_in
from edgeproof.stages.trim import trim, vocabulary, with_trimmed


def _load(given: StageInput, generating: bool = False) -> Any:
    return load_model(given.plan.checkpoint, generating, given.plan.context)


def _load_checked(given: StageInput, generating: bool) -> Any:
    model = _load(given, generating)
    check_finite(given.plan.checkpoint.name, model)
    limit = getattr(model.config, "max_position_embeddings", None)  # It may be a default.
    check_context(given.plan.context, limit, given.plan.checkpoint)
    return model


def _direct(given: StageInput) -> bool:
    return choose_route(given.plan.job.recipe, obstacle_in(given.inputs["export"])) == "direct"


def _fallback(given: StageInput, sidecars: Path, integers: Path) -> FallbackExport:
    plan, model = given.plan, _load(given)
    weights, tokenizer = Weights(model.get_parameter, integers), Tokenizer(sidecars)
    job = plan.job
    return FallbackExport(
        job.name, model, weights, tokenizer, job.recipe, plan.context, _about(given)
    )


def _about(given: StageInput) -> About:
    return About(given.plan.credits, task_tools(given.plan.job.task_file))


def _confirm_fit(given: StageInput) -> None:
    """The refusals that need no weights, so that they come before minutes of calibration."""
    mark = given.tools / "fits" / fingerprint(given.plan.stage_keys)
    if mark.exists():
        return
    recipe, exported = given.plan.job.recipe, given.inputs["export"]
    target, tokenizer = formats.get(recipe.format), Tokenizer(exported / "source")
    if not formats.FORMATS[recipe.format].serves_chats:
        refuse_stop_strings(given.plan.checkpoint.name, tokenizer)
    if _direct(given):
        graph = Graph.read(exported / "graph.json")
        target.accept(graph, tokenizer, recipe)
        window = next(iter(graph.windows(given.plan.context)), None)
        if recipe.quantized:
            Allocation(graph, target.scheme(recipe)).ceiling(recipe)
    else:
        source = _fallback(given, exported / "source", exported)
        window = window_of(source.model.config, given.plan.context)
        fallback_route(recipe.format).accept(source)
    if window:
        formats.FORMATS[recipe.format].check_window(tokenizer, window)
    mark.parent.mkdir(exist_ok=True)
    mark.touch()


def _trace(given: StageInput, model: Any, folder: Path) -> None:
    try:
        trace(given.plan.checkpoint.name, model, given.plan.context).write(folder / "graph.json")
    except Inexpressible as error:
        (folder / OBSTACLE).write_text(str(error), encoding="utf-8")


def foresee(given: StageInput, folder: Path) -> None:
    """What `export` will find, from the config alone."""
    _trace(given, stand_in(given.plan.checkpoint, given.plan.context), folder)


def rows(given: StageInput, folder: Path) -> None:
    """Refuse a row that the template rejects or the context cannot hold. No weights are read."""
    job = given.plan.job
    with TemporaryDirectory() as name:
        write_tokenizer(given.plan.checkpoint, Path(name))
        tokenizer = Tokenizer(Path(name))
        for file in job.row_files.values():
            check_chats(file, tokenizer)
        if job.task_file:
            list(questions(job.task_file, tokenizer, given.plan.context))


def export(given: StageInput, folder: Path) -> None:
    model = _load_checked(given, generating=False)
    _trace(given, model, folder)
    write_sidecars(given.plan.checkpoint, model, folder / "source")


def reference(given: StageInput, folder: Path) -> None:
    model, context = _load_checked(given, generating=True), given.plan.context
    tokenizer = write_sidecars(given.plan.checkpoint, model, folder / "source")
    with on_device(model, given.plan.job.device):
        write_reference(model, tokenizer, context, window_of(model.config, context), folder)


def answers(given: StageInput, folder: Path) -> None:
    """The original's, which all recipes share."""
    plan, model = given.plan, _load(given, generating=True)
    assert plan.job.task_file
    tokenizer = write_sidecars(plan.checkpoint, model, folder / "source")  # It is never trimmed.
    asked = list(questions(plan.job.task_file, tokenizer, plan.context))
    with on_device(model, plan.job.device):
        answer_in_batches(model, tokenizer, asked, counter(folder)).write(folder / ANSWERS)


def calibrate(given: StageInput, folder: Path) -> None:
    recipe, tokenizer = given.plan.job.recipe, Tokenizer(given.inputs["export"] / "source")
    model = _load(given, generating=not recipe.calibration)
    assert recipe.calibration_tokens
    file = given.plan.job.calibration_file
    with on_device(model, given.plan.job.device):
        tokens = calibration_rows(model, tokenizer, file, recipe.calibration_tokens, recipe.seed)
    save_file({"rows": tokens.cpu()}, folder / "rows.safetensors")


def quantize(given: StageInput, folder: Path) -> None:
    recipe, text = given.plan.job.recipe, given.inputs.get("calibrate")
    rows = load_file(text / "rows.safetensors")["rows"] if text else None
    if not _direct(given):
        source = _fallback(given, given.inputs["export"] / "source", folder)
        if record := fallback_route(recipe.format).quantize(source, rows):
            record.write(folder / QUANTIZATION)
        return
    graph = Graph.read(given.inputs["export"] / "graph.json")
    model, scheme = _load(given), formats.get(recipe.format).scheme(recipe)
    with on_device(model, given.plan.job.device):
        weights = Weights(model.get_parameter, folder)
        record = quantize_model(graph, weights, scheme, recipe, rows, counter(folder))
    record.write(folder / QUANTIZATION)


def lower(given: StageInput, folder: Path) -> None:
    recipe, integers = given.plan.job.recipe, given.inputs.get("quantize", given.inputs["export"])
    shutil.copytree(given.inputs["export"] / "source", folder, dirs_exist_ok=True)
    if not _direct(given):
        return fallback_route(recipe.format).write(_fallback(given, folder, integers), folder)
    model = _load(given)
    exported = Export(
        graph=Graph.read(given.inputs["export"] / "graph.json"),
        weights=Weights(model.get_parameter, integers),
        model=model,
        tokenizer=Tokenizer(folder),
        recipe=recipe,
        context=given.plan.context,
        name=given.plan.job.name,
        about=_about(given),
    )
    formats.get(recipe.format).write(exported, folder)


def check(given: StageInput, folder: Path) -> None:
    traits = formats.FORMATS[given.plan.job.recipe.format]
    file = given.artifact or traits.model_files(given.inputs["lower"])[0]
    evidence = Evidence()
    if given.stage == "runtime":  # First, so that a wrong tokenizer is named as the cause.
        evidence = check_tokenizer(
            traits.folder_of(file), given.plan.checkpoint, bool(given.artifact)
        )
    try:
        evidence += _measure(given, file, folder)
    except RunnerError as error:
        message = str(error).replace(f"{file.parent}{os.sep}", "")
        failure = confirm(given.stage, "runs", False, message, error.position)  # type: ignore[arg-type]
        evidence += Evidence(measurements=(failure,))
    evidence.write(folder / EVIDENCE)


def _measure(given: StageInput, file: Path, folder: Path) -> Evidence:
    plan, target = given.plan, formats.get(given.plan.job.recipe.format)
    model = _load(given)
    original = Reference(given.inputs["reference"], model)
    tokenizer = Tokenizer(given.inputs["reference"] / "source")
    load, calibration = partial(target.load, file, plan.context), plan.job.calibration_file
    match given.stage:
        case "parity":
            runner = load()
            evidence = check_parity(runner, original, tokenizer)
            if plan.job.evaluation_file:
                evaluation = plan.job.evaluation_file
                evidence += check_evaluation(runner, model, tokenizer, evaluation, calibration)
            return evidence
        case "task":  # It is scored with the verdict, so that another scoring runs nothing again.
            assert plan.job.task_file
            asked = list(questions(plan.job.task_file, tokenizer, plan.context, calibration))
            answer(load(), tokenizer, asked, counter(folder)).write(folder / ANSWERS)
            return Evidence()
        case "long-context":
            return check_long_context(load(), original)
        case "generation":
            return check_generation(load, original, tokenizer)
    return target.check_runtime(
        Subject(file, plan.context, tokenizer, model, given.tools, plan.job.task_file)
    )


def inspect(given: StageInput, folder: Path) -> None:
    """Write the context that a file declares. One that does not load fails its checks later."""
    assert given.artifact
    context, target = given.plan.context, formats.get(given.plan.job.recipe.format)
    with suppress(RunnerError):
        context = target.load(given.artifact, context).context
    (folder / "context").write_text(str(context))


STAGES = {
    stage.__name__: stage
    for stage in (
        rows,
        trim,
        vocabulary,
        foresee,
        export,
        reference,
        answers,
        calibrate,
        quantize,
        lower,
        inspect,
    )
}


def perform(argument: str, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    given = with_trimmed(StageInput.model_validate_json(argument))
    check_device(given.plan.job.device)
    # Idle threads spin, so jobs that each took every core would slow each other many times over.
    torch.set_num_threads(threads := max(1, torch.get_num_threads() // given.sharers))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    # Any of these may be the first to run, since recipes share the ones before it.
    unfitted = "export" in given.inputs and given.stage not in ("rows", "trim", "export", *GATES)
    try:
        with torch.no_grad():
            if unfitted:
                _confirm_fit(given)
            STAGES.get(given.stage, check)(given, folder)
    except Unexportable as error:
        refusal = f"{given.plan.checkpoint.name} cannot take the second route: {error}."
        raise InputError(f"{obstacle_in(given.inputs['export']) or ''} {refusal}".strip()) from None
