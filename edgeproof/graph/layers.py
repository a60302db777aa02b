"""Record whole the layers that runtimes have operators for, and that quantisers work on."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, activations

from edgeproof.graph import measure
from edgeproof.graph import nodes as n
from edgeproof.graph.arithmetic import Arithmetic
from edgeproof.graph.ledger import TOKENS, Unsupported, pointer

ATTENTION = "edgeproof"
HARMLESS_ARGUMENTS = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict"}
L2_EPS = 1e-6
"""What transformers' delta rule adds when it normalises queries and keys."""


def _batch_first(y: Tensor) -> Tensor:
    """For [1, tokens, …], and for tokens alone."""
    return y.view(TOKENS, -1)


class Recorder(Arithmetic):
    def __init__(self, model: PreTrainedModel, tokens: Tensor, context: int) -> None:
        super().__init__({id(weight): name for name, weight in model.named_parameters()}, context)
        self.model = model
        self.tokens = tokens
        self.rotations: list[n.Rotation] = []
        self.tables: dict[int, tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]] = {}
        self.measured: dict[tuple[int, int], int] = {}
        self.masks: dict[int, tuple[Tensor, Callable[..., Tensor]]] = {}
        with self.making(tokens):
            raise Unsupported("computes with the tokens' ids")

    @contextmanager
    def attached(self) -> Iterator[None]:
        AttentionInterface.register(ATTENTION, self.attention)
        AttentionMaskInterface.register(ATTENTION, self.mask)
        recorded = {"apply_rotary_pos_emb": self.rope, "torch_chunk_gated_delta_rule": self.delta}
        config = self.model.config
        source = inspect.getmodule(self.model)
        with ExitStack() as stack:
            for name, module in self.model.named_modules():
                before = partial(self.enter, name)
                after = partial(self.leave, name)
                stack.enter_context(module.register_forward_pre_hook(before))
                stack.enter_context(module.register_forward_hook(after, with_kwargs=True))
            for name, record in recorded.items():
                stock = getattr(source, name, None)
                if stock:
                    stack.enter_context(patch.object(source, name, partial(record, stock)))
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = ATTENTION
            with self:
                yield

    def enter(self, name: str, module: Any, args: Any) -> None:
        self.layers.append(f"{name or 'the model'} ({type(module).__name__})")
        self.paused += type(module) is nn.Linear or isinstance(module, nn.Embedding)

    def leave(self, name: str, module: Any, args: Any, kwargs: Any, y: Any) -> None:
        self.paused -= type(module) is nn.Linear or isinstance(module, nn.Embedding)
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        traced = any(map(self.ledger.holds, inputs))
        kind = type(module)
        with self.making(y):
            if isinstance(module, nn.Embedding):
                # A table of positions may be given the tokens first, for their shape.
                self.embed(
                    name,
                    module,
                    inputs[-1] if traced and self.ledger.holds(inputs[-1]) else None,
                    y,
                )
            elif "Rotary" in kind.__name__ and isinstance(y, tuple):
                self.note_table(module, args, kwargs, y[0])
            elif traced and kind is nn.Linear:
                self.linear(name, module, inputs[0], y)
            elif traced and "Norm" in kind.__name__ and isinstance(y, Tensor):
                self.norm(name, module, inputs, y)
            elif traced and inspect.getmodule(kind) is activations:
                self.activation(module, inputs[0], y)
        self.layers.pop()

    def named(self, module: Any) -> dict[str, str | None]:
        return {key: self.names.get(id(getattr(module, key, None))) for key in ("weight", "bias")}

    def embed(self, name: str, module: Any, ids: Tensor | None, y: Tensor) -> None:
        rows, width = module.weight.shape
        weight = self.named(module)["weight"]
        emit = partial(self.ledger.emit, name=name, weight=weight, rows=rows, shape=(width,))
        if ids is None:
            if weight is None or (offset := measure.position_offset(module.weight, y)) is None:
                return  # A constant, such as the row for one type of token.
            if offset + self.context > rows:
                raise Unsupported(f"has {rows - offset} positions, fewer than the context")
            node = emit(n.EmbedPosition, ["tokens"], offset=offset)
        elif torch.equal(ids.view(1, -1), torch.where(self.tokens < rows, self.tokens, 0)):
            node = emit(n.Embed, ["tokens"])
            factor = measure.embedding_scale(module)
            if factor != 1:
                node = self.ledger.emit(n.Scale, [node], factor=factor)
        else:
            raise Unsupported("looks up something other than tokens or positions")
        self.ledger.assign(y, node, _batch_first)

    def linear(self, name: str, module: Any, x: Tensor, y: Tensor) -> None:
        source, arrange = self.ledger.read(x)
        if arrange(x)[0].numel() != module.in_features:
            raise Unsupported("is applied to several parts of each token")
        source = self.ledger.shaped(source, module.in_features)
        shape = y.shape[-1:]
        fields = self.named(module) | {"transposed": hasattr(module, "stored_transposed")}
        node = self.ledger.emit(n.Linear, [source], name=name, shape=shape, **fields)
        self.ledger.assign(y, node, arrange)

    def norm(self, name: str, module: Any, inputs: list[Tensor], y: Tensor) -> None:
        """One of another kind stays as the arithmetic that it is made of."""
        x, *gates = inputs
        if len(gates) > 1 or not (found := measure.norm(module, x, bool(gates))):
            return
        source, arrange = self.ledger.read(x)
        node = self.ledger.emit(n.Norm, [source], name=name, **self.named(module), **found)
        for gate in gates:
            opening = self.ledger.emit(n.Activation, [self.ledger.read(gate)[0]], kind="silu")
            node = self.ledger.emit(n.Mul, [node, opening])
        self.ledger.assign(y, node, arrange)

    def activation(self, module: Any, x: Tensor, y: Tensor) -> None:
        if pointer(x) != pointer(y) and (kind := measure.activation(module)):
            source, arrange = self.ledger.read(x)
            self.ledger.assign(y, self.ledger.emit(n.Activation, [source], kind=kind), arrange)

    def note_table(self, module: Any, args: Any, kwargs: Any, cos: Tensor) -> None:
        call = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        positions = call.get("position_ids")
        if positions is not None:

            def table(at: Tensor) -> Any:
                return module.forward(**call | {"position_ids": at.expand_as(positions)})

            self.tables[pointer(cos)] = (cos, table)

    def rope(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """The arguments are the values to turn, and then the cosines and sines."""
        tables = [
            at for at, x in enumerate(args) if torch.is_tensor(x) and pointer(x) in self.tables
        ]
        if not tables:
            return stock(*args, **kwargs)
        values = args[: tables[0]]
        cos, _, *rest = args[tables[0] :]

        def apply(x: Tensor, positions: Tensor) -> Any:
            y = stock(*[x] * len(values), *self.tables[pointer(cos)][1](positions), *rest, **kwargs)
            return y if isinstance(y, Tensor) else y[0]

        with self.making():
            results = stock(*args, **kwargs)
        for x, y in zip(values, [results] if len(values) == 1 else results, strict=True):
            with self.making(y):
                source, arrange = self.ledger.read(x)
                key = (pointer(cos), x.shape[-1])
                if key not in self.measured:
                    known = [b for name, b in self.model.named_buffers() if "inv_freq" in name]
                    self.rotations.append(measure.rotation(apply, known, x, arrange, self.context))
                    self.measured[key] = len(self.rotations) - 1
                node = self.ledger.emit(n.Rope, [source], rotation=self.measured[key])
                self.ledger.assign(y, node, arrange)
        return results

    def mask(self, mask_function: Callable[..., Tensor], **others: Any) -> Tensor:
        mask = torch.zeros(1, 1, TOKENS, TOKENS)
        self.masks[pointer(mask)] = (mask, mask_function)
        return mask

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
        y = torch.zeros(1, TOKENS, q.shape[1], v.shape[-1])
        with self.making(y):
            inputs = [self.ledger.read(x)[0] for x in (q, k, v)]
            given = {name for name, value in others.items() if value is not None}
            given -= {name for name in given if isinstance(others[name], bool)}
            unknown = given - HARMLESS_ARGUMENTS
            if unknown:
                raise Unsupported(f"gives its attention `{min(unknown)}`")
            if v.shape != k.shape:
                raise Unsupported("has values of another size than its keys")
            if attention_mask is None or pointer(attention_mask) not in self.masks:
                raise Unsupported("makes an attention mask of its own")
            window = measure.window(self.masks[pointer(attention_mask)][1], self.context)
            if window is None and (sliding_window or 0) >= self.context:
                window = sliding_window
            scale = q.shape[-1] ** -0.5 if scaling is None else scaling
            node = self.ledger.emit(n.Attention, inputs, scale=scale, window=window, cap=softcap)
            self.ledger.assign(y, node, _batch_first)
        return y, None

    def delta(self, stock: Any, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
        y = torch.zeros(v.shape)
        emit = self.ledger.emit
        with self.making(y):
            inputs = [self.ledger.read(x)[0] for x in (q, k, v, given["g"], given["beta"])]
            size = q.shape[-1]
            if not given.get("use_qk_l2norm_in_kernel"):
                raise Unsupported("runs the delta rule on keys that are not normalised")
            # A vector of length 1 is an RMS norm's, over the root of its size.
            unit = {"weight": None, "bias": None, "eps": L2_EPS / size, "centred": False}
            for at, gain in enumerate((1 / size, size**-0.5)):
                inputs[at] = emit(n.Norm, [inputs[at]], offset=gain, **unit)
            self.ledger.assign(y, emit(n.DeltaRule, inputs, shape=v.shape[2:]), _batch_first)
        return y, None
