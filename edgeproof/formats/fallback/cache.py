"""transformers' cache, with keys and values written by position and all other state in a vector."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    STATIC_LAYER_TYPE_MAPPING,
    Cache,
    StaticLayer,
    get_layer_types_and_kwargs,
)

UNWINDOWED = {
    "sliding_attention": "full_attention",
    "chunked_attention": "full_attention",
    "hybrid_sliding": "hybrid",
}
"""The model's own mask keeps the window. The cache keeps all, so that any return is exact."""

Store = Callable[[str, Tensor], Tensor]
"""Writes a step's keys or values under a name, and gives those of the whole context."""


class _Positioned:
    store: Store
    index: int
    cumulative_length: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.cumulative_length = self.cumulative_length + keys.shape[-2]
        self.keys = self.store(f"keys_{self.index}", keys)
        self.values = self.store(f"values_{self.index}", values)
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.cumulative_length


@cache
def _positioned(kind: type) -> Any:
    if not issubclass(kind, StaticLayer):
        return kind
    return type(kind.__name__, (_Positioned, kind), {"_layer_type": None})


class PositionedCache(Cache):
    """Its first use finds out what the model keeps. `at` then gives it for any step."""

    def __init__(self, config: PreTrainedConfig, context: int, store: Store) -> None:
        kinds, options = get_layer_types_and_kwargs(config)
        classes = (STATIC_LAYER_TYPE_MAPPING[UNWINDOWED.get(kind, kind)] for kind in kinds)
        pairs = zip(classes, options, strict=True)
        super().__init__([_positioned(kind)(max_cache_len=context, **each) for kind, each in pairs])
        self.context = context
        self.store = store

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kw: Any) -> Any:
        while len(self.layers) <= layer_idx:  # A config may count fewer layers than attend.
            self.layers.append(_positioned(StaticLayer)(self.context))
        layer: Any = self.layers[layer_idx]
        layer.store = self.store
        layer.index = layer_idx
        return layer.update(keys, values, *args, **kw)

    def states(self) -> dict[int, list[Tensor]]:
        """By layer, what is not kept by position."""
        found = (filter(_is_state, tree_leaves(_fields(layer))) for layer in self.layers)
        return {index: each for index, each in enumerate(map(list, found)) if each}

    def state_vector(self) -> Tensor:
        """All of `states`, end to end, in fp32."""
        parts = [x.flatten().float() for each in self.states().values() for x in each]
        return torch.cat(parts) if parts else torch.zeros(0)

    def at(self, start: Tensor, state: Tensor | None) -> "PositionedCache":
        """A copy that holds `start` tokens and, if one is given, this `state_vector`."""
        taken = 0

        def restored(like: Tensor) -> Tensor:
            nonlocal taken
            if state is None or not _is_state(like):
                return start.clone()  # A count of tokens.
            taken += like.numel()
            return state[taken - like.numel() : taken].view(like.shape).to(like.dtype).clone()

        other = copy.copy(self)
        other.layers = [copy.copy(layer) for layer in self.layers]
        for layer in other.layers:
            vars(layer).update(tree_map_only(Tensor, restored, _fields(layer)))
        return other


def _fields(layer: Any) -> dict[str, Any]:
    return {name: x for name, x in sorted(vars(layer).items()) if name not in ("keys", "values")}


def _is_state(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0
