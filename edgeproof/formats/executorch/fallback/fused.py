"""The fallback route's model, with ExecuTorch's own operators for the cache and for attention."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from edgeproof.formats.fallback.cached_model import CachedModel
from edgeproof.formats.fallback.refusal import blaming

STOCK = "eager_attention_forward"
Kind = Literal["causal", "masked", "stock"]


class FusedModel(CachedModel):
    """A layer's attention is fused if that gives the same at both ends of the context."""

    def __init__(self, model: PreTrainedModel, context: int) -> None:
        import_module("executorch.extension.llm.custom_ops.custom_ops")
        self.position = 0
        self.measuring = True
        self.kinds: dict[int, Kind] = {}
        """How each attention is computed, by `_identity` of its module."""
        super().__init__(model, context)
        generator = torch.Generator().manual_seed(0)
        for kept in self.buffers(recurse=False):
            kept.normal_(generator=generator)
        with blaming(model, "cannot reach the end of the context"):
            for position in (context - 1, 1):
                self(*self.example_inputs(1, position))
        self.measuring = False
        for kept in self.buffers(recurse=False):
            kept.zero_()

    @contextmanager
    def starting_at(self, start: Tensor) -> Iterator[None]:
        self.position = start.item()  # type: ignore[assignment]
        torch._check(self.position >= 0)
        torch._check(self.position < self.context)
        sources = {inspect.getmodule(kind) for kind in map(type, self.model.modules())}
        with super().starting_at(start), ExitStack() as stack:
            for source in sources:
                stock = vars(source).get(STOCK)
                if stock:
                    stack.enter_context(patch.object(source, STOCK, partial(self._attend, stock)))
            yield

    def write(self, kept: Tensor, new: Tensor) -> None:
        torch.ops.llama.update_cache(new.contiguous(), kept, self.position)

    def _attend(self, stock: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(module, *args, **kwargs).arguments
        given: list[Any] = [*call.values(), None, None, None, None]
        q, k, v, mask = given[1:5]
        fused = partial(self._fused, q, k, v, call.get("scaling"))
        layer = _identity(module)
        if self.measuring and layer not in self.kinds and self._fits(k, v, mask):
            self.kinds[layer] = "masked" if mask.any() else "causal"
        if self.kinds.setdefault(layer, "stock") != "stock":
            y = fused(mask if self.kinds[layer] == "masked" else None)
            if not self.measuring or _same(y, stock(module, *args, **kwargs)[0]):
                return y, None
            self.kinds[layer] = "stock"
        return stock(module, *args, **kwargs)

    def _fits(self, k: Any, v: Any, mask: Any) -> bool:
        plain = isinstance(mask, Tensor) and mask.shape == (1, 1, 1, self.context)
        return plain and mask.is_floating_point() and k.shape == v.shape

    def _fused(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None
    ) -> Tensor:
        """The output, [1, tokens, heads, size]. With no mask, it reads only keys up to its own."""
        _, heads, count, size = q.shape
        shared = k.shape[1]
        q = q.reshape(shared, heads // shared, count, size).transpose(1, 2).contiguous()
        k = k.reshape(shared, self.context, 1, size).contiguous()
        v = v.reshape(shared, self.context, 1, size).contiguous()
        seen = (self.position, None) if mask is None else (0, mask[0, 0].contiguous())
        y: Tensor = torch.ops.llama.custom_sdpa(q, k, v, *seen, 0.0, mask is None, scale)
        return y.transpose(0, 1).contiguous().view(1, count, heads, size)


def _identity(module: nn.Module) -> int:
    """If a model shares any module, torch.export calls proxies, which share only the attributes."""
    return id(vars(module))


def _same(actual: Tensor, expected: Tensor) -> bool:
    """Whether they differ by rounding alone. On noise, a soft cap or a sink changes little."""
    limit = 2e-5 * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= limit)
