"""Record what a model computes between its layers, at torch's dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from edgeproof.graph import elementwise as each
from edgeproof.graph import nodes as n
from edgeproof.graph.ledger import TOKENS, Ledger, Unsupported

COPIES = {"clone", "_to_copy", "copy", "native_dropout"}
MOVES = {"cat", "stack", "repeat", "index", "index_select", "flip", "roll"}
FILLS = ("zeros", "ones", "empty", "full")
SHAPE_ALONE = {name for fill in FILLS for name in (f"{fill}_like", f"new_{fill}")}
MEANINGS = {
    "topk": "chooses among experts or keys",
    "mm": "multiplies by a matrix outside a linear layer",
    "baddbmm": "computes attention by itself",
}
BINARY: dict[str, type[n.Add | n.Mul | n.Div]] = {"add": n.Add, "mul": n.Mul, "div": n.Div}
UNARY = {"silu", "gelu", "tanh", "sigmoid", "softplus", "square", "sqrt", "rsqrt"}
POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}


def _variance(x: Tensor, axes: list[int], correction: float = 1, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(axes, keepdim=True)).square()
    return squares.sum(axes, keepdim) / (x.shape[axes[0]] - correction)


def _small_product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] > each.MOST_PIECES:
        raise Unsupported("computes attention by itself")
    terms = [a[..., at, None] * b[:, None, at] for at in range(a.shape[-1])]
    return sum(terms[1:], terms[0])


REWRITES: dict[str, Callable[..., Tensor]] = {
    "neg": lambda x: x * -1,
    "sub": lambda x, y: x + y * -1,
    "rsub": lambda x, y: x * -1 + y,
    "relu": lambda x: x.clamp(min=0),
    "clamp_min": lambda x, low: x.clamp(min=low),
    "clamp_max": lambda x, high: x.clamp(max=high),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "sum": lambda x, axes, keepdim=False: x.mean(axes, keepdim) * x.shape[axes[0]],
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "bmm": _small_product,
}
"""Operators that are recorded as others."""


class Arithmetic(TorchDispatchMode):
    def __init__(self, names: dict[int, str], context: int) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.names = names
        self.context = context
        self.layers: list[str] = ["the model"]
        self.paused = 0
        self.replays: dict[int, tuple[Tensor, Callable[[int], Tensor]]] = {}
        """Whatever is made from positions, with what gives it for a later first position."""

    @contextmanager
    def making(self, *results: Any) -> Iterator[None]:
        """Whatever stops these from being recorded is kept in their place."""
        self.paused += 1
        try:
            yield
        except Unsupported as fault:
            fault.layer = fault.layer or self.layers[-1]
            for result in tree_leaves(results):
                if isinstance(result, Tensor):
                    self.ledger.write(result, self.ledger.fault(fault))
        finally:
            self.paused -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.__name__.split(".")[0]
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if not any(self.ledger.holds(x) for x in tree_leaves(args)):
            return self._without_tokens(func, op, args, kwargs)
        given = args
        in_place = op.endswith("_")
        if in_place and not self.ledger.holds(args[0]):
            given = (args[0].clone(), *args[1:])
        y = func(*args, **kwargs)
        if op in SHAPE_ALONE or func.is_view or op == "_unsafe_view":
            return y
        with self.making(y):
            # A fault moves with the numbers that it stands for, unless it is in an index.
            moved = (
                tree_leaves(args[: 1 + (op == "copy_")])
                if op.rstrip("_") in {*COPIES, *MOVES}
                else []
            )
            for x in reversed(tree_leaves(args)[len(moved) :]):
                shadow = self.ledger.shadow(x)
                if shadow is not None:
                    self.ledger.check(shadow)
            self._record(func, op.removesuffix("_"), y, given, kwargs)
        return y

    def _without_tokens(self, func: Any, op: str, args: Any, kwargs: Any) -> Any:
        y = func(*args, **kwargs)
        if not isinstance(y, Tensor):
            return y
        if op == "arange" and len(y) == TOKENS:
            self.replays[id(y)] = (y, lambda first: y + first)
        elif func.is_view and id(args[0]) in self.names:
            self.names[id(y)] = self.names[id(args[0])]
            self.replays[id(y)] = (y, lambda first: y)  # It is held, so that its id stays its own.
        elif not op.endswith("_") and any(id(x) in self.replays for x in tree_leaves(args)):

            def replay(first: int) -> Any:
                return func(*tree_map(lambda x: self._replay(x, first), args), **kwargs)

            self.replays[id(y)] = (y, replay)
        return y

    def _replay(self, x: Any, first: int) -> Any:
        return self.replays[id(x)][1](first) if id(x) in self.replays else x

    def _record(self, func: Any, op: str, y: Any, args: Any, kwargs: dict[str, Any]) -> None:
        x = args[0]
        plain = len(args) == 1
        if op in COPIES and tree_leaves(y)[0].is_floating_point():
            self._copy(tree_leaves(y)[0], args[op == "copy"])
        elif op in MOVES and not any(map(self.ledger.holds, tree_leaves(args[1:]))):
            self.ledger.write(y, func(tree_map(self._addresses, x), *args[1:], **kwargs))
        elif op in BINARY and not kwargs:
            self._elementwise(each.binary(BINARY[op]), y, x, args[1])
        elif op in UNARY and (plain or args[1:] == (1, 20)):
            kind = "gelu_tanh" if kwargs.get("approximate") == "tanh" else op
            self._elementwise(each.unary(n.Activation, kind=kind), y, x)
        elif op == "pow" and isinstance(args[1], int | float) and args[1] in POWERS:
            self._elementwise(each.unary(n.Activation, kind=POWERS[args[1]]), y, x)
        elif op == "clamp" and not any(isinstance(bound, Tensor) for bound in args[1:]):
            low, high = [*args[1:], None, None][:2]
            self._elementwise(each.unary(n.Clamp, low=low, high=high), y, x)
        elif op == "mean" and not plain and len(args[1]) == 1:
            self._mean(y, x, args[1][0] % x.dim())
        elif op == "convolution":
            self._convolution(y, *args)
        elif op in REWRITES and (op == "neg" or op == "relu" or not plain):
            self._rewrite(y, lambda: REWRITES[op](*args, **kwargs))
        else:
            raise Unsupported(MEANINGS.get(op, f"uses torch's `{op.strip('_')}`"))

    def _addresses(self, x: Tensor) -> Tensor:
        shadow = self.ledger.shadow(x)
        if shadow is not None:
            return shadow
        fault = Unsupported("joins constants to a token's values")
        fault.layer = self.layers[-1]
        return self.ledger.fault(fault).expand(x.shape)

    def _copy(self, y: Tensor, x: Tensor) -> None:
        self.ledger.write(y, self._addresses(x).clone())

    def _rewrite(self, y: Tensor, compute: Callable[[], Tensor]) -> None:
        paused = self.paused
        self.paused = 0
        try:
            with self:
                same = compute()
        finally:
            self.paused = paused
        self._copy(y, same.view(y.shape))

    def _elementwise(self, build: each.Build, y: Tensor, *inputs: Any) -> None:
        shadows = [self.ledger.shadow(x) for x in inputs]
        traced = next(shadow for shadow in shadows if shadow is not None)
        arrange = self.ledger.arrangement(traced.expand(y.shape))

        def numbers(x: Any) -> Tensor:
            """[positions, *shape], over the whole context if it is made from positions."""
            if id(x) not in self.replays or id(x) in self.names:
                return arrange(torch.as_tensor(x).expand(y.shape))
            if x.numel() != TOKENS:
                raise Unsupported("uses a table computed from positions")
            steps = (self._replay(x, first) for first in range(0, self.context, TOKENS))
            factors = torch.cat([step.flatten() for step in steps])
            shape = arrange(y).shape[1:]
            return factors[: self.context].view(-1, *[1] * len(shape)).expand(-1, *shape)

        operands = [
            each.Operand(numbers(x), False)
            if shadow is None
            else each.Operand(arrange(shadow.expand(y.shape)), True)
            for x, shadow in zip(inputs, shadows, strict=True)
        ]
        addresses = torch.empty(y.shape, dtype=torch.int64)
        each.record(self.ledger, build, operands, arrange(addresses))
        self.ledger.write(y, addresses)

    def _mean(self, y: Tensor, x: Tensor, axis: int) -> None:
        if axis < x.dim() - 1:
            if x.shape[axis] > each.MOST_PIECES:
                raise Unsupported("takes a mean over tokens or heads")
            first, *rest = x.unbind(axis)
            return self._rewrite(y, lambda: sum(rest, first) / x.shape[axis])
        name, arrange = self.ledger.read(x)
        mean = self.ledger.emit(n.Mean, [name], shape=(*self.ledger.shape(name)[:-1], 1))
        self.ledger.assign(y.view(*x.shape[:-1], 1), mean, arrange)

    def _convolution(self, y: Tensor, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> None:
        """transformers pads both ends of [1, channels, tokens], and drops the last outputs."""
        stride, padding, dilation, _, _, groups = settings
        channels = len(weight)
        taps = weight.shape[-1]
        causal = (stride, padding, dilation, groups) == ([1], [taps - 1], [1], channels)
        if not causal or x.shape != (1, channels, TOKENS) or id(weight) not in self.names:
            raise Unsupported("uses a convolution that is not causal, or mixes channels")
        name, arrange = self.ledger.read(x)
        named = {"weight": self.names[id(weight)], "bias": self.names.get(id(bias))}
        node = self.ledger.emit(n.Convolve, [name], taps=taps, **named)
        self.ledger.assign(y[..., :TOKENS], node, arrange)
