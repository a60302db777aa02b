"""transformers' own forward pass as a module that owns its cache, for `torch.export`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from transformers import PreTrainedModel

from edgeproof.formats.fallback.cache import PositionedCache
from edgeproof.formats.fallback.refusal import Unexportable, agree, blaming, first_to_differ

SAMPLE_CHUNKS = (5, 1, 1, 14, 1)
"""The sizes in which a sample of tokens is fed, to try a model's cache."""
UNCACHED = "does not work with a cache of a fixed size"


class CachedModel(nn.Module):
    """`forward(tokens[1, S], positions) -> logits[1, 1, V]`, of which `positions[0]` is read.

    A model with a recurrent state takes that as a third input, and gives the next as an output.
    """

    def __init__(self, model: PreTrainedModel, context: int) -> None:
        super().__init__()
        self.model = model
        self.context = context
        self.start = torch.tensor(0)
        self.gives_positions = False
        self.arguments = set(inspect.signature(model.forward).parameters)
        with blaming(model, UNCACHED):
            self.cache = PositionedCache(model.config, context, self.store)
            self._logits(torch.zeros(1, 1, dtype=torch.int64), self.cache)
        self.state_size = len(self.cache.state_vector())

    def forward(
        self, tokens: Tensor, positions: Tensor, state: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        with self.starting_at(positions[0]):
            cache = self.cache.at(self.start, state)
            logits = self._logits(tokens, cache)
        return logits if state is None else (logits, cache.state_vector())

    @contextmanager
    def starting_at(self, start: Tensor) -> Iterator[None]:
        before = self.start
        self.start = start
        try:
            yield
        finally:
            self.start = before

    def store(self, name: str, new: Tensor) -> Tensor:
        """Keep keys or values, [1, heads, S, size], and return all, [1, heads, context, size]."""
        _, heads, count, size = new.shape
        if not count:  # ExecuTorch's operator would abort.
            raise ValueError("The model dropped the step's tokens.")
        if not size:  # Latent attention may keep keys alone.
            return new.new_zeros(1, heads, self.context, 0)
        if name not in self._buffers:  # Each head is a batch of its own.
            self.register_buffer(name, torch.zeros(heads, self.context, 1, size))
        kept: Tensor = getattr(self, name)
        self.write(kept, new.reshape(heads, count, 1, size))
        return kept.view(1, heads, self.context, size)

    def write(self, kept: Tensor, new: Tensor) -> None:
        kept.index_copy_(1, self.start + torch.arange(new.shape[1]), new)

    def example_inputs(self, count: int, start: int = 0) -> tuple[Tensor, ...]:
        """Arguments for `forward`: seeded tokens, their start, and a zero state if it has one."""
        generator = torch.Generator().manual_seed(0)
        vocabulary = self.model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocabulary, (1, count), generator=generator)
        state = (torch.zeros(self.state_size),) if self.state_size else ()
        return (tokens, torch.tensor([start]), *state)

    def sample(self) -> Tensor:
        """Seeded tokens, [1, sum(SAMPLE_CHUNKS)]."""
        return self.example_inputs(sum(SAMPLE_CHUNKS))[0]

    def uncached_logits(self) -> Tensor:
        """The model's own logits after the sample, [1, 1, V]."""
        logits: Tensor = self.model(input_ids=self.sample(), use_cache=False).logits
        return logits[:, -1:]

    def cached_logits(self) -> Tensor:
        """The same, with the sample fed in parts through the cache."""
        tokens, _, *state = self.example_inputs(sum(SAMPLE_CHUNKS))
        start = 0
        logits: Tensor
        for part in tokens.split(1 if state else list(SAMPLE_CHUNKS), 1):
            output = self(part, torch.tensor([start]), *state)
            logits, *state = output if state else (output,)
            start += part.shape[1]
        return logits

    def confirm(self) -> None:
        """Refuse a model whose cache does not give the logits of the whole text."""
        with blaming(self.model, UNCACHED):
            if agree(self.cached_logits(), self.uncached_logits()) or self._agrees_with_positions():
                return
            layer = first_to_differ(self.model, self.uncached_logits, self.cached_logits)
            raise Unexportable(f"{layer} gives other values in steps than for a whole text")

    def export(self, chunk: int, positions: bool = False) -> ExportedProgram:
        """The program for up to `chunk` tokens. With `positions`, it takes one for each token."""
        tokens, start, *state = self.example_inputs(min(chunk, 3))
        length = Dim("length", min=1, max=chunk) if chunk > 1 else Dim.STATIC
        inputs = (tokens, torch.arange(tokens.shape[1]) if positions else start, *state)
        shapes = ({1: length}, {0: length if positions else Dim.STATIC}, *(None for _ in state))
        try:
            with blaming(self.model, "cannot be recorded by torch.export"):
                return torch.export.export(self, inputs, dynamic_shapes=shapes)
        except Unexportable:  # It may count positions in a way that needs a plain number.
            if self.gives_positions or not self._agrees_with_positions():
                raise
        return self.export(chunk, positions)

    def _agrees_with_positions(self) -> bool:
        """Whether the cache works once the model is told its positions, as it then always is.

        Most models count from their cache, some with an offset, so that is not the default.
        """
        if "position_ids" in self.arguments:
            self.gives_positions = True
            with blaming(self.model, UNCACHED):
                self.gives_positions = agree(self.cached_logits(), self.uncached_logits())
        return self.gives_positions

    def _logits(self, tokens: Tensor, cache: PositionedCache) -> Tensor:
        options: dict[str, Any] = {"cache": cache, "use_cache": True}
        if "logits_to_keep" in self.arguments:
            options["logits_to_keep"] = 1
        if self.gives_positions:
            options["position_ids"] = self.start + torch.arange(tokens.shape[1])[None]
        logits: Tensor = self.model(input_ids=tokens, **options).logits
        return logits[:, -1:]
