"""transformers' own forward pass as a module that owns its cache, for `torch.export`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from edgeproof.formats.fallback.cache import Layers
from edgeproof.formats.fallback.refusal import Unexportable, agree, blaming, first_to_differ

STEPS = (5, 1, 1, 14, 1)
UNCACHED = "does not work with a cache of a fixed size"


class Step(nn.Module):
    """`forward(tokens[1, S], positions) -> logits[1, 1, V]`, of which `positions[0]` is read.

    A model with a recurrent state takes that as a third input, and gives the next as an output.
    """

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context
        self.start = torch.tensor(0)
        arguments = inspect.signature(model.forward).parameters
        self.gives_positions = False
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        with blaming(model, UNCACHED):
            self.layers = Layers(model.config, context, self.store)
            self._logits(torch.zeros(1, 1, dtype=torch.int64), self.layers)
        self.state_size = len(self.layers.vector())

    def forward(self, tokens: Tensor, positions: Tensor, state: Tensor | None = None) -> Any:
        with self.stepping(positions[0]):
            layers = self.layers.at(self.start, state)
            logits = self._logits(tokens, layers)
        return logits if state is None else (logits, layers.vector())

    @contextmanager
    def stepping(self, start: Tensor) -> Iterator[None]:
        before, self.start = self.start, start
        try:
            yield
        finally:
            self.start = before

    def store(self, name: str, new: Tensor) -> Tensor:
        """`new` is [1, heads, S, size]. Each head is kept as a batch of its own."""
        _, heads, count, size = new.shape
        if not count:  # ExecuTorch's operator would abort.
            raise ValueError("The model dropped the step's tokens.")
        if not size:  # Latent attention may keep keys alone.
            return new.new_zeros(1, heads, self.context, 0)
        if name not in self._buffers:
            self.register_buffer(name, torch.zeros(heads, self.context, 1, size))
        kept = getattr(self, name)
        self.write(kept, new.reshape(heads, count, 1, size))
        return kept.view(1, heads, self.context, size)  # type: ignore[no-any-return]

    def write(self, kept: Tensor, new: Tensor) -> None:
        kept.index_copy_(1, self.start + torch.arange(new.shape[1]), new)

    def inputs(self, count: int, start: int = 0) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(0)
        rows = self.model.get_input_embeddings().num_embeddings
        tokens = torch.randint(rows, (1, count), generator=generator)
        state = (torch.zeros(self.state_size),) if self.state_size else ()
        return (tokens, torch.tensor([start]), *state)

    def sample(self) -> Tensor:
        return self.inputs(sum(STEPS))[0]

    def whole(self) -> Any:
        """The model's own logits after the sample, with no cache."""
        return self.model(input_ids=self.sample(), use_cache=False).logits[:, -1:]

    def stepwise(self) -> Any:
        """Its logits after the sample, fed in steps."""
        (tokens, _, *state), start = self.inputs(sum(STEPS)), 0
        for part in tokens.split(1 if state else list(STEPS), 1):
            output = self(part, torch.tensor([start]), *state)
            logits, *state = output if state else (output,)
            start += part.shape[1]
        return logits

    def confirm(self) -> None:
        """Refuse a model whose steps do not give the logits of the whole text."""
        with blaming(self.model, UNCACHED):
            if not agree(self.stepwise(), self.whole()) and not self._agrees_given_positions():
                layer = first_to_differ(self.model, self.whole, self.stepwise)
                raise Unexportable(f"{layer} gives other values in steps than for a whole text")

    def _agrees_given_positions(self) -> bool:
        """Most models count from their cache, some with an offset. Others must be told."""
        if "position_ids" in inspect.signature(self.model.forward).parameters:
            self.gives_positions = True
            with blaming(self.model, UNCACHED):
                self.gives_positions = agree(self.stepwise(), self.whole())
        return self.gives_positions

    def export(self, most: int, positions: bool = False) -> ExportedProgram:
        """For steps of up to `most` tokens. With `positions`, it takes one for each token."""
        tokens, first, *state = self.inputs(min(most, 3))
        length = Dim("length", min=1, max=most) if most > 1 else Dim.STATIC
        inputs = (tokens, torch.arange(tokens.shape[1]) if positions else first, *state)
        shapes = ({1: length}, {0: length if positions else Dim.STATIC}, *(None for _ in state))
        try:
            with blaming(self.model, "cannot be recorded by torch.export"):
                return torch.export.export(self, inputs, dynamic_shapes=shapes)
        except Unexportable:  # It may count positions in a way that needs a plain number.
            if self.gives_positions or not self._agrees_given_positions():
                raise
        return self.export(most, positions)

    def _logits(self, tokens: Tensor, layers: Layers) -> Any:
        options: dict[str, Any] = {"cache": layers, "use_cache": True, **self.options}
        if self.gives_positions:
            options["position_ids"] = self.start + torch.arange(tokens.shape[1])[None]
        output = self.model(input_ids=tokens, **options)
        return output.logits[:, -1:]
