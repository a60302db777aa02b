"""Whether a GEMM file's activations fit fp16. A CPU computes them in a wider type and hides it."""

from functools import partial

from torch import Tensor

from edgeproof.checks.original import TransformersRunner
from edgeproof.quantize.overflow import overflow_fault
from edgeproof.records.evidence import Measurement, confirm


def check_fp16_range(runner: TransformersRunner, texts: list[list[int]]) -> Measurement:
    """Over the tensors that pass between modules, which a GPU stores in fp16."""
    peaks: dict[str, float] = {}

    def note(name: str, module: object, inputs: tuple[object, ...], output: object) -> None:
        for value in (*inputs[:1], output):
            if isinstance(value, Tensor) and value.is_floating_point():
                peaks[name] = max(float(value.abs().max()), peaks.get(name, 0))

    modules = runner.model.named_modules()
    hooks = [module.register_forward_hook(partial(note, name)) for name, module in modules]
    for text in texts:
        runner.reset()
        runner.feed(text)
    for hook in hooks:
        hook.remove()
    fault = overflow_fault(peaks)
    return confirm("runtime", "activations fit fp16", not fault, f"{fault}. Use the awq recipe")
