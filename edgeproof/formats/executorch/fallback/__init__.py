"""A `.pte` by the second route: `torch.export`, torchao and ExecuTorch's own lowering."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from edgeproof.config.recipe import ExecutorchRecipe
from edgeproof.errors import InputError
from edgeproof.formats.executorch.checking.tokenizer import refuse_unreadable
from edgeproof.formats.executorch.fallback.fused import FusedStep
from edgeproof.formats.executorch.fallback.loop import looped
from edgeproof.formats.executorch.fallback.lowering import give_integers, in_edge_dialect, lowered
from edgeproof.formats.executorch.format import scheme
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing.lower import write_program
from edgeproof.formats.executorch.writing.tokenizer import write_for_runner
from edgeproof.formats.fallback import FallbackExport
from edgeproof.formats.fallback.layers import make_plain
from edgeproof.formats.fallback.quantizer import quantize_layers
from edgeproof.formats.fallback.refusal import Unexportable, agree, blaming
from edgeproof.formats.fallback.step import STEPS
from edgeproof.records.manifest import Quantization

UNLOWERED = "has an operation that ExecuTorch cannot lower"


def accept(source: FallbackExport) -> None:
    refuse_unreadable(source.tokenizer)
    if source.recipe.of(ExecutorchRecipe).cache_bits != 32:
        raise InputError("cache_bits: the second route keeps its cache in fp32. Remove the key.")
    if source.recipe.group_size == "row":
        raise InputError("group_size: the second route takes groups, not rows. Use 32.")
    step = _confirmed(source)
    with blaming(source.model, UNLOWERED):
        in_edge_dialect(step.export(1), step)


def quantize(source: FallbackExport, rows: Tensor | None) -> Quantization:
    make_plain(source.model)
    return quantize_layers(source.model, source.weights, scheme(source.recipe), source.recipe, rows)


def write(source: FallbackExport, folder: Path) -> None:
    """With a chunk of tokens at once if the model can be lowered for that, and else with one."""
    step, most = (
        _confirmed(source),
        min(source.recipe.of(ExecutorchRecipe).prefill_chunk, source.context),
    )
    expected = None if source.recipe.quantized else step.whole()
    for name, module in source.model.named_modules():
        if matrix := source.weights.matrix(name):
            give_integers(module, matrix)
    write_for_runner(source.tokenizer, folder)
    if most > 1 and not step.state_size:
        with suppress(Unexportable):
            return _write_step(source, step, most, folder / "model.pte", expected)
    _write_step(source, step, 1, folder / "model.pte", None)


def _confirmed(source: FallbackExport) -> FusedStep:
    make_plain(source.model)
    step = FusedStep(source.model.float(), source.context)
    step.confirm()
    return step


def _write_step(
    source: FallbackExport, step: FusedStep, most: int, path: Path, expected: Tensor | None
) -> None:
    model, context, tokenizer = source.model, source.context, source.tokenizer
    with blaming(model, UNLOWERED):
        result = lowered(in_edge_dialect(step.export(most), step))
    forward = partial(looped, lowered=result, context=context)
    ids = (tokenizer.bos_id, tokenizer.stop_ids)
    write_program(path, forward, model.config.vocab_size, context, *ids)
    del result, forward
    with blaming(model, "has an operation whose types or shapes ExecuTorch's kernels reject"):
        runner = PteRunner(path, context)
        *_, logits = (runner.feed(tokens.tolist()) for tokens in step.sample()[0].split(STEPS))
    if expected is not None and not agree(logits, expected):
        raise Unexportable(f"{type(model).__name__} gives other logits in chunks")
