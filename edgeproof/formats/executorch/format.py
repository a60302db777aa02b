"""The ExecuTorch format."""

from pathlib import Path

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import Recipe
from edgeproof.formats.executorch.lower import write_model
from edgeproof.formats.executorch.runner import PteRunner
from edgeproof.formats.executorch.runtime import check_stock_runner
from edgeproof.formats.interface import Export, Subject
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.records.evidence import Evidence


def accept(graph: Graph, tokenizer: Tokenizer, recipe: Recipe) -> None:
    """ExecuTorch takes any shapes."""


def scheme(recipe: Recipe) -> Scheme:
    rows = Layout(bits=8)
    groups = (recipe.group_size,) if recipe.group_size else (32,)
    grouped = Layout(bits=4, groups=groups, scale_type="bfloat16")
    return Scheme(
        low=grouped if recipe.bits == 4 else rows,
        high=rows,
        table=rows,
        head=grouped.but(groups=(32,)) if recipe.head_bits == 4 else None,
        int8_activations=True,
        bytes_per_node=1500,
    )


def write(export: Export, folder: Path) -> None:
    write_model(export, folder / "model.pte")


def load(file: Path, context: int) -> PteRunner:
    return PteRunner(file, context)


def check_runtime(subject: Subject) -> Evidence:
    return check_stock_runner(subject)
