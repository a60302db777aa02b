"""What each stage does, inside its child process."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

# Loaded before the fork, since every model's own module starts by importing what this one does.
from transformers.models.llama import modeling_llama  # noqa: F401

from edgeproof import formats
from edgeproof.checkpoint.load import check_finite, load_model, window_of
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import summary
from edgeproof.checks.generation import check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.parity import check_parity
from edgeproof.checks.quality import score_texts
from edgeproof.checks.reference import Reference, write_reference
from edgeproof.checks.runner import Runner
from edgeproof.data import corpus
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.interface import Export, Subject
from edgeproof.graph.nodes import Graph
from edgeproof.graph.trace import trace
from edgeproof.quantize.allocation import Allocation
from edgeproof.quantize.calibration import calibration_rows
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.store import Weights
from edgeproof.records.evidence import Evidence, confirm
from edgeproof.stages.execute import Work
from edgeproof.stages.package import EVIDENCE, QUANTIZATION

EVALUATION_TOKENS = 8192


def _load_checked(work: Work, generating: bool) -> Any:
    checkpoint, context = work.plan.checkpoint, work.plan.context
    model = load_model(checkpoint, generating)
    check_finite(checkpoint.name, model)
    if context > (limit := getattr(model.config, "max_position_embeddings", context)):
        raise InputError(
            f"context: {context} is beyond the {limit} positions of {checkpoint.name}."
        )
    return model


def _confirm_fit(work: Work) -> None:
    """The refusals that need only the graph, so that they come before minutes of calibration."""
    recipe, graph = work.plan.job.recipe, Graph.read(work.inputs["export"] / "graph.json")
    target = formats.get(recipe.format)
    target.accept(graph, Tokenizer(work.inputs["export"] / "source"), recipe)
    if recipe.bits < 32:
        Allocation(graph, target.scheme(recipe)).ceiling(recipe)


def export(work: Work, folder: Path) -> None:
    model = _load_checked(work, generating=False)
    trace(work.plan.checkpoint.name, model, work.plan.context).write(folder / "graph.json")
    write_sidecars(work.plan.checkpoint, model, folder / "source")


def reference(work: Work, folder: Path) -> None:
    model, context = _load_checked(work, generating=True), work.plan.context
    tokenizer = write_sidecars(work.plan.checkpoint, model, folder / "source")
    write_reference(model, tokenizer, context, window_of(model.config, context), folder)


def calibrate(work: Work, folder: Path) -> None:
    recipe, tokenizer = work.plan.job.recipe, Tokenizer(work.inputs["export"] / "source")
    model = load_model(work.plan.checkpoint, generating=not recipe.calibration)
    rows = calibration_rows(
        model, tokenizer, recipe.calibration, recipe.calibration_tokens, recipe.seed
    )
    save_file({"rows": rows}, folder / "rows.safetensors")


def quantize(work: Work, folder: Path) -> None:
    recipe, graph = work.plan.job.recipe, Graph.read(work.inputs["export"] / "graph.json")
    weights = Weights(load_model(work.plan.checkpoint).get_parameter, folder)
    rows = (
        load_file(work.inputs["calibrate"] / "rows.safetensors")["rows"]
        if recipe.calibrated
        else None
    )
    scheme = formats.get(recipe.format).scheme(recipe)
    quantize_model(graph, weights, scheme, recipe, rows).write(folder / QUANTIZATION)


def lower(work: Work, folder: Path) -> None:
    recipe, model = work.plan.job.recipe, load_model(work.plan.checkpoint)
    shutil.copytree(work.inputs["export"] / "source", folder, dirs_exist_ok=True)
    exported = Export(
        graph=Graph.read(work.inputs["export"] / "graph.json"),
        weights=Weights(model.get_parameter, work.inputs.get("quantize", work.inputs["export"])),
        model=model,
        tokenizer=Tokenizer(folder),
        recipe=recipe,
        context=work.plan.context,
    )
    formats.get(recipe.format).write(exported, folder)


def check(work: Work, folder: Path) -> None:
    plan, name = work.plan, work.plan.job.recipe.format
    file = work.artifact or formats.FORMATS[name].model_files(work.inputs["lower"])[0]
    model = load_model(plan.checkpoint)
    original = Reference(work.inputs["reference"], model)
    tokenizer = Tokenizer(work.inputs["reference"] / "source")
    load: Callable[[], Runner] = partial(formats.get(name).load, file, plan.context)
    try:
        match work.stage:
            case "parity":
                runner = load()
                evidence = check_parity(runner, original, tokenizer)
                if plan.job.evaluation:
                    evidence += _evaluate(
                        runner, model, tokenizer, plan.job.evaluation, plan.context
                    )
            case "long-context":
                evidence = check_long_context(load(), original)
            case "generation":
                evidence = check_generation(load, original, tokenizer)
            case _:
                subject = Subject(file, plan.context, tokenizer, model, work.tools)
                evidence = formats.get(name).check_runtime(subject)
    except RunnerError as error:
        message = str(error).replace(f"{file.parent}{os.sep}", "")
        failure = confirm(work.stage, "runs", False, message, error.position)  # type: ignore[arg-type]
        evidence = Evidence(measurements=(failure,))
    evidence.write(folder / EVIDENCE)


def _evaluate(
    runner: Runner, model: Any, tokenizer: Tokenizer, path: Path, context: int
) -> Evidence:
    windows = corpus.windows(corpus.tokenize(path, tokenizer), tokenizer.prefix, context)
    every = sum(map(len, windows)) // EVALUATION_TOKENS + 1
    figures = summary(score_texts(runner, model, windows[::every]))
    return Evidence(
        metrics={f"{name}_evaluation": figures[name] for name in ("kl", "top1", "perplexity_ratio")}
    )


def inspect(work: Work, folder: Path) -> None:
    """Write the context that a file declares. One that does not load fails its checks later."""
    assert work.artifact
    try:
        context = (
            formats.get(work.plan.job.recipe.format).load(work.artifact, work.plan.context).context
        )
    except RunnerError:
        context = work.plan.context
    (folder / "context").write_text(str(context))


STAGES = {
    stage.__name__: stage for stage in (export, reference, calibrate, quantize, lower, inspect)
}


def perform(argument: str, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    work = Work.model_validate_json(argument)
    # Idle threads spin, so jobs that each took every core would slow each other many times over.
    torch.set_num_threads(threads := max(1, torch.get_num_threads() // work.sharers))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    # Any of these may be the first to run, since recipes share the ones before it.
    if "export" in work.inputs and work.stage in ("reference", "calibrate", "quantize", "lower"):
        _confirm_fit(work)
    with torch.no_grad():
        STAGES.get(work.stage, check)(work, folder)
