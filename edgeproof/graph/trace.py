"""Record transformers' own forward pass as a graph. Nothing here knows a model family.

Arithmetic is recorded at torch's dispatcher. Linear layers, norms, rotary embeddings and attention
are recorded whole, where they return. An operation with no node is an error only if the logits
depend on it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from edgeproof.errors import InputError
from edgeproof.graph import measure
from edgeproof.graph import nodes as n
from edgeproof.graph.evaluate import Evaluator

TOKENS = 13
UNCHANGED = {"to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach", "dropout"}
HARMLESS_ARGUMENTS = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions"}


@dataclass(frozen=True)
class Unsupported:
    what: str


class Recorder(TorchDispatchMode):
    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context = model, context
        self.nodes: dict[str, n.Node] = {}
        self.rotations: list[n.Rotation] = []
        # Holding each tensor keeps its id from being used again.
        self.origins: dict[int, tuple[Tensor, str | Unsupported]] = {}
        self.names = {id(weight): name for name, weight in model.named_parameters()}
        self.tables: dict[int, Callable[[Tensor], tuple[Tensor, Tensor]]] = {}
        self.measured: dict[int, int] = {}

    def origin(self, tensor: Any) -> str | Unsupported | None:
        return self.origins.get(id(tensor), (None, None))[1]

    def mark(self, tensor: Tensor, origin: str | Unsupported) -> None:
        self.origins[id(tensor)] = (tensor, origin)

    def emit(self, kind: Any, result: Tensor, inputs: list[Any], /, **fields: Any) -> None:
        origins = [self.origin(x) or Unsupported("a tensor not made from tokens") for x in inputs]
        if failed := [each for each in origins if isinstance(each, Unsupported)]:
            return self.mark(result, failed[0])
        fields.setdefault("name", f"{kind.__name__.lower()}_{len(self.nodes)}")
        fields.setdefault("shape", result.shape[2:])
        if fields["name"] in self.nodes:
            return self.mark(result, Unsupported(f"a second use of {fields['name']}"))
        self.nodes[fields["name"]] = kind(inputs=origins, **fields)
        self.mark(result, fields["name"])

    def like(self, x: Tensor) -> tuple[int, ...]:
        """The shape of a value's node, which stays token-major when the tensor is transposed."""
        origin = self.origin(x)
        return self.nodes[origin].shape if origin in self.nodes else ()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        origins = [origin for x in tree_leaves(args) if (origin := self.origin(x))]
        if origins and not self.record(func.__name__.split(".")[0], result, args, kwargs or {}):
            failed = [each for each in origins if isinstance(each, Unsupported)]
            for output in tree_leaves(result):
                if isinstance(output, Tensor):
                    self.mark(output, failed[0] if failed else Unsupported(str(func)))
        return result

    def record(self, op: str, y: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        x, origin = args[0], self.origin(args[0])
        if op in ("mul", "add") and origin is None:
            return self.record(op, y, args[::-1], kwargs)
        if origin is None:
            return False
        shape = self.like(x)
        swaps_heads = op == "transpose" and sorted(args[1:]) == [1, 2] and len(shape) == 2
        if op in UNCHANGED or swaps_heads or (op in ("slice", "view") and y.shape == x.shape):
            self.mark(y, origin)
        elif op in ("view", "reshape") and x.shape[:2] == y.shape[:2] == (1, TOKENS):
            self.emit(n.Reshape, y, [x])
        elif op in ("add", "mul") and self.like(args[1]) == shape and not kwargs:
            self.emit(n.Add if op == "add" else n.Mul, y, list(args), shape=shape)
        elif op in ("mul", "div") and not self.origin(args[1]) and _is_scalar(args[1]):
            factor = float(args[1]) if op == "mul" else 1 / float(args[1])
            self.emit(n.Scale, y, [x], shape=shape, factor=factor)
        elif op in ("silu", "gelu", "tanh"):
            kind = "gelu_tanh" if kwargs.get("approximate") == "tanh" else op
            self.emit(n.Activation, y, [x], shape=shape, kind=kind)
        elif op in ("slice", "chunk") and shape:
            for part in tree_leaves(y):
                if part.shape[:-1] != x.shape[:-1] or part.stride() != x.stride():
                    return False
                start = part.storage_offset() - x.storage_offset()
                self.emit(n.Slice, part, [x], shape=(*shape[:-1], part.shape[-1]), start=start)
        else:
            return False
        return True

    def name_of(self, weight: Tensor | None) -> str | None:
        return None if weight is None else self.names[id(weight)]

    def after_module(self, name: str, module: Any, args: Any, kwargs: Any, y: Any) -> None:
        if module is self.model.get_input_embeddings():
            self.emit(
                n.Embed, y, [args[0]], weight=self.name_of(module.weight), rows=len(module.weight)
            )
            if (factor := measure.embedding_scale(module)) != 1:
                self.emit(n.Scale, y, [y], factor=factor)
        elif type(module) is nn.Linear:
            weight, bias = self.name_of(module.weight), self.name_of(module.bias)
            self.emit(n.Linear, y, [args[0]], name=name, weight=weight, bias=bias)
        elif "Norm" in type(module).__name__ and (found := measure.norm(module)):
            weight, bias = self.name_of(module.weight), self.name_of(getattr(module, "bias", None))
            shape = self.like(args[0])
            self.emit(
                n.Norm, y, [args[0]], name=name, shape=shape, weight=weight, bias=bias, **found
            )
        elif "Rotary" in type(module).__name__:
            call = inspect.signature(module.forward).bind(*args, **kwargs).arguments
            self.tables[id(y[0])] = lambda at: module.forward(**call | {"position_ids": at[None]})
            self.mark(y[0], Unsupported("this use of rotary embeddings"))

    def rope(self, stock: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        results = stock(q, k, cos, sin)
        if id(cos) in self.tables:
            if id(cos) not in self.measured:
                self.measured[id(cos)] = len(self.rotations)
                buffers = [b for name, b in self.model.named_buffers() if "inv_freq" in name]
                table = self.tables[id(cos)]
                self.rotations.append(measure.rotation(stock, table, buffers, q, self.context))
            for x, y in zip((q, k), results, strict=True):
                self.emit(n.Rope, y, [x], shape=self.like(x), rotation=self.measured[id(cos)])
        return results

    def attention(
        self,
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        unknown = [name for name, value in others.items() if value is not None]
        if unknown := sorted(set(unknown) - HARMLESS_ARGUMENTS):
            raise InputError(f"its attention takes `{unknown[0]}`, which no format implements")
        if attention_mask is not None or not getattr(module, "is_causal", True):
            raise InputError("its attention is not causal")
        y = torch.zeros(q.transpose(1, 2).shape)
        scale = q.shape[-1] ** -0.5 if scaling is None else scaling
        self.emit(n.Attention, y, [q, k, v], scale=scale, window=sliding_window, cap=softcap)
        return y, None

    @contextmanager
    def attached(self) -> Iterator[None]:
        AttentionInterface.register("edgeproof", self.attention)
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                hook = partial(self.after_module, name)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            source = inspect.getmodule(self.model)
            if stock := getattr(source, "apply_rotary_pos_emb", None):
                recorded = partial(self.rope, stock)
                stack.enter_context(patch.object(source, "apply_rotary_pos_emb", recorded))
            self.model.config._attn_implementation = "edgeproof"
            stack.callback(setattr, self.model.config, "_attn_implementation", "eager")
            with self:
                yield

    def graph(self, logits: Tensor) -> n.Graph:
        output = self.origin(logits)
        if not isinstance(output, str):
            raise InputError(f"it uses {output.what if output else 'an unknown operation'}")
        needed, kept = {output}, []
        for node in reversed(self.nodes.values()):
            if node.name in needed:
                needed.update(node.inputs)
                kept.append(node)
        graph = n.Graph(nodes=tuple(reversed(kept)), rotations=tuple(self.rotations))
        if not graph.attentions:
            raise InputError("it does not use transformers' attention interface")
        return graph


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


@torch.inference_mode()
def trace(name: str, model: Any, context: int) -> n.Graph:
    """The model's graph, confirmed against the model on other tokens of another length."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, 3 * TOKENS), generator=generator)
    recorder, first = Recorder(model, context), tokens[:, -TOKENS:].clone()
    recorder.mark(first, "tokens")
    try:
        with recorder.attached():
            logits = model(input_ids=first, use_cache=False).logits
        graph = recorder.graph(logits)
        expected = model(input_ids=tokens, use_cache=False).logits
        actual = Evaluator(graph, model.get_parameter).run(tokens)
        if not (actual - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise InputError("its recorded graph does not reproduce its logits")
    except InputError as error:
        raise InputError(f"{name} cannot be exported faithfully: {error}.") from None
    return graph
