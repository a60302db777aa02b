"""Say which layer stops the fallback route, in the model's own terms."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from edgeproof.errors import InputError

TOLERANCE = 1e-3
"""Of the largest value."""


class Unexportable(InputError):
    """Its message continues "the model cannot take the fallback route:"."""


def described(model: PreTrainedModel, module: nn.Module | None) -> str:
    """The module's name and class, or the model's class if it is none of its layers."""
    name = {each: name for name, each in model.named_modules()}.get(module)
    if name:
        return f"{name} ({type(module).__name__})"
    return type(model).__name__


@contextmanager
def blaming(model: PreTrainedModel, fault: str) -> Iterator[None]:
    """Whatever is raised becomes a refusal of the layer that was running."""
    try:
        yield
    except (InputError, MemoryError, OSError):
        raise
    except Exception as error:  # Exporters and models raise every kind.
        traceback.print_exception(error)  # To the stage's log.
        modules = set(model.modules())
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        running = [each for each in owners if isinstance(each, nn.Module) and each in modules]
        if isinstance(error, GuardOnDataDependentSymNode):
            fault = "chooses what to compute by its input's values"
        elif "Constraints violated" in str(error):  # torch.export raises this under several types.
            fault = "chooses what to compute by its input's length"
        layer = described(model, running[-1] if running else None)
        raise Unexportable(f"{layer} {fault}") from None


def agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())


def first_to_differ(
    model: PreTrainedModel, one: Callable[[], Any], other: Callable[[], Any]
) -> str:
    """The first layer whose output for the last token is not the same in two runs."""
    expected = _outputs(model, one)
    actual = _outputs(model, other)
    shared = (m for m, y in expected.items() if m in actual and actual[m].shape == y.shape)
    return described(model, next((m for m in shared if not agree(actual[m], expected[m])), None))


def _outputs(model: PreTrainedModel, run: Callable[[], Any]) -> dict[nn.Module, Tensor]:
    found = {}

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        y = next(iter(tree_leaves(output)), None)
        if isinstance(y, Tensor) and y.dim() == 3 and y.dtype == torch.float32:
            found[module] = y[:, -1].clone()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(keep))
        run()
    return found
