"""Lower a model for one chunk of tokens, put it in a loop, and try the file."""

from functools import partial
from pathlib import Path

from torch import Tensor

from edgeproof.config.recipe import ExecutorchRecipe
from edgeproof.errors import InputError
from edgeproof.formats.executorch.fallback.fused import FusedModel
from edgeproof.formats.executorch.fallback.integers import give_integers
from edgeproof.formats.executorch.fallback.loop import looped
from edgeproof.formats.executorch.fallback.lowering import in_edge_dialect, lowered
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing.lower import write_program
from edgeproof.formats.fallback.cached_model import SAMPLE_CHUNKS
from edgeproof.formats.fallback.layers import make_plain
from edgeproof.formats.fallback.refusal import Unexportable, agree, blaming
from edgeproof.formats.interface import Export

CANNOT_LOWER = "has an operation that ExecuTorch cannot lower"
CANNOT_RUN = "has an operation whose types or shapes ExecuTorch's kernels reject"


def accept(export: Export) -> None:
    recipe = export.recipe.of(ExecutorchRecipe)
    if recipe.cache_bits != 32:
        raise InputError("cache_bits: the fallback route keeps its cache in fp32. Remove the key.")
    if recipe.group_size == "row":
        raise InputError("group_size: the fallback route takes groups, not rows. Use 32.")
    cached = _confirmed(export)
    with blaming(export.model, CANNOT_LOWER):
        in_edge_dialect(cached.export(1), cached)


def write_model(export: Export, path: Path) -> list[str]:
    """Write a file that takes prompts in chunks if it can. Returns a warning if it cannot."""
    cached = _confirmed(export)
    expected = None if export.recipe.quantized else cached.uncached_logits()
    give_integers(export.model, export.weights)
    chunk = min(export.recipe.of(ExecutorchRecipe).prefill_chunk, export.context)
    if chunk == 1:
        _write_file(export, cached, 1, path)
        return []
    try:
        _write_chunked(export, cached, chunk, path, expected)
        return []
    except Unexportable as error:
        cause = str(error)
    _write_file(export, cached, 1, path)
    return [
        f"It reads a prompt one token at a time, which is slow. For a chunk of tokens, {cause}."
    ]


def _confirmed(export: Export) -> FusedModel:
    make_plain(export.model)
    cached = FusedModel(export.model.float(), export.context)
    cached.confirm()
    return cached


def _write_chunked(
    export: Export, cached: FusedModel, chunk: int, path: Path, expected: Tensor | None
) -> None:
    if cached.state_size:
        layer = min(cached.cache.states())
        raise Unexportable(f"the recurrent state of layer {layer} cannot be recorded")
    logits = _write_file(export, cached, chunk, path)
    if expected is not None and not agree(logits, expected):
        raise Unexportable(f"{type(export.model).__name__} gives other logits than it should")


def _write_file(export: Export, cached: FusedModel, chunk: int, path: Path) -> Tensor:
    """Write and run the file. Returns its logits after the model's sample, [1, vocabulary]."""
    model = export.model
    tokenizer = export.tokenizer
    with blaming(model, CANNOT_LOWER):
        program = lowered(in_edge_dialect(cached.export(chunk), cached))
    forward = partial(looped, lowered=program, context=export.context)
    vocabulary = model.config.vocab_size
    write_program(path, forward, vocabulary, export.context, tokenizer.bos_id, tokenizer.stop_ids)
    del program, forward  # They hold a copy of the weights.
    with blaming(model, CANNOT_RUN):
        runner = PteRunner(path, export.context)
        logits = [runner.feed(part.tolist()) for part in cached.sample()[0].split(SAMPLE_CHUNKS)]
    return logits[-1]
