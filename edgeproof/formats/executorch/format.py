"""The ExecuTorch format."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import ExecutorchRecipe, Recipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch.checking.runtime import check_stock_runner
from edgeproof.formats.executorch.checking.tokenizer import check_native, refuse_unreadable
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing.lower import write_model
from edgeproof.formats.executorch.writing.tokenizer import for_runner, write_for_runner
from edgeproof.formats.interface import Export, Subject
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.records.evidence import Evidence


def accept(graph: Graph, tokenizer: Tokenizer, recipe: Recipe) -> None:
    refuse_unreadable(tokenizer)


def scheme(recipe: Recipe) -> Scheme:
    rows, narrow_rows, rotated = Layout(bits=8), Layout(bits=4), "rotate" in recipe.methods
    grouped = Layout(bits=4, groups=(32,), scale_type="bfloat16")
    size = recipe.group_size or 32
    low = narrow_rows if size == "row" else grouped.but(groups=(size,))
    return Scheme(
        low=low if recipe.bits == 4 else rows,
        high=rows,
        for_grids=(grouped,),
        fused=False,
        table=rows,
        lookup=grouped if recipe.bits == 4 else None,
        # One scale a row takes half the time, and is close enough once outliers are spread.
        head=(narrow_rows if rotated else grouped)
        if recipe.of(ExecutorchRecipe).head_bits == 4
        else None,
        rotated=rotated,
        rotated_head=rotated or "awq" in recipe.methods,
        int8_activations=True,
        bytes_per_node=1500,
    )


def write(export: Export, folder: Path) -> None:
    write_model(export, folder / "model.pte")
    write_for_runner(export.tokenizer, folder)


def check_runtime(subject: Subject) -> Evidence:
    """A bare file is run with the tokenizer that would be shipped with it."""
    folder, source = subject.file.parent, subject.tokenizer
    try:
        beside = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
    except InputError as error:
        raise RunnerError(str(error)) from None
    with nullcontext(beside) if beside else for_runner(source) as shipped:
        evidence = Evidence(measurements=(check_native(shipped, source),))
        if evidence.measurements[0].status == "failed":
            return evidence
        return evidence + check_stock_runner(replace(subject, tokenizer=shipped))


load = PteRunner
