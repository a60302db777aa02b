"""For every number in a forward pass, the node, token and element that it is.

Each storage has a shadow of such addresses. So views, transposes and changes in place need no
rules, and a tensor becomes slices of nodes only when some arithmetic reads it.
"""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from edgeproof.graph import nodes as n

TOKENS = 13
NODE = 2**40
TOKEN = 2**32
"""An address is `node * NODE + token * TOKEN + element`. A negative one numbers a fault."""
Arrange = Callable[[Tensor], Tensor]


class Unsupported(Exception):
    """What a layer does, in words that follow its name. It matters only if the logits need it."""

    layer = ""


class Irregular(Unsupported):
    def __init__(self) -> None:
        super().__init__("reorders a token's values")


class Ledger:
    def __init__(self) -> None:
        self.nodes: list[n.Node] = []
        self.indices: dict[str, int] = {}
        self.faults: list[Unsupported] = []
        # Holding each storage keeps its pointer from being used again.
        self.shadows: dict[int, tuple[torch.UntypedStorage, Tensor]] = {}
        self.parts: dict[tuple[Any, ...], str] = {}

    def holds(self, x: Any) -> bool:
        """Whether it depends on the tokens."""
        return isinstance(x, Tensor) and x.numel() > 0 and pointer(x) in self.shadows

    def shadow(self, x: Any) -> Tensor | None:
        if not self.holds(x):
            return None
        if len(self.shadows[pointer(x)][1]) * x.element_size() != x.untyped_storage().nbytes():
            raise Unsupported("computes with complex numbers, or another type's bits")
        return self.shadows[pointer(x)][1].as_strided(x.shape, x.stride(), x.storage_offset())

    def write(self, x: Tensor, addresses: Tensor) -> None:
        if not x.numel():
            return
        if pointer(x) not in self.shadows:
            size = x.untyped_storage().nbytes() // x.element_size()
            rest = self.fault(Unsupported("joins constants to a token's values"))
            self.shadows[pointer(x)] = (x.untyped_storage(), rest.repeat(size))
        shadow = self.shadow(x)
        assert shadow is not None
        shadow.copy_(addresses)

    def fault(self, fault: Unsupported) -> Tensor:
        if fault not in self.faults[-1:]:
            self.faults.append(fault)
        return torch.tensor(-len(self.faults))

    def check(self, addresses: Tensor) -> None:
        least = int(addresses.min())
        if least < 0:
            raise self.faults[-least - 1]

    def emit(self, kind: Any, inputs: list[str], /, **fields: Any) -> str:
        stem = fields.pop("name", f"{kind.__name__.lower()}_{len(self.nodes)}")
        uses = (f"{stem}#{use}" if use > 1 else stem for use in count(1))
        name = next(each for each in uses if each not in self.indices)
        if "shape" not in fields:
            fields["shape"] = self.shape(inputs[0])
        self.indices[name] = len(self.nodes)
        self.nodes.append(kind(name=name, inputs=inputs, **fields))
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        return self.nodes[self.indices[name]].shape

    def addresses(self, name: str) -> Tensor:
        """[tokens, elements]"""
        tokens = torch.arange(TOKENS)[:, None] * TOKEN
        return self.indices[name] * NODE + tokens + torch.arange(math.prod(self.shape(name)))

    def assign(self, y: Tensor, name: str, arrange: Arrange) -> None:
        """Record that `arrange(y)` is this node's value."""
        addresses = torch.empty(y.shape, dtype=torch.int64)
        arranged = arrange(addresses)
        arranged.copy_(self.addresses(name).view(arranged.shape))
        self.write(y, addresses)

    def arrangement(self, addresses: Tensor) -> Arrange:
        """What views a tensor laid out like this one as [tokens, *shape], without the batch."""
        self.check(addresses)
        tokens = addresses % NODE // TOKEN
        for axis, size in enumerate(tokens.shape):
            for after in (False, True) if size % TOKENS == 0 else ():
                arrange = _tokens_first(axis, after)
                if (arrange(tokens).flatten(1) == torch.arange(TOKENS)[:, None]).all():
                    return arrange
        raise Unsupported("mixes tokens")

    def read(self, x: Tensor) -> tuple[str, Arrange]:
        """The node that a tensor is, and how it is laid out."""
        addresses = self.shadow(x)
        if addresses is None:
            raise Unsupported("reads a tensor that is not made from the tokens")
        arrange = self.arrangement(addresses)
        return self.value(arrange(addresses)), arrange

    def value(self, addresses: Tensor) -> str:
        """The node with these addresses, [tokens, *shape]. It is cut from others if need be."""
        self.check(addresses)
        if not (addresses.flatten(1).diff(dim=0) == TOKEN).all():
            raise Unsupported("mixes tokens")
        if addresses.dim() > 3:
            raise Irregular
        return self._gather(addresses[0])

    def shaped(self, name: str, *shape: int) -> str:
        node = self.nodes[self.indices[name]]
        if node.shape == shape:
            return name
        if isinstance(node, n.Reshape):
            return self.shaped(node.inputs[0], *shape)
        return self._part(n.Reshape, name, shape=shape)

    def _gather(self, addresses: Tensor) -> str:
        flat = addresses.flatten()
        whole = self.nodes[int(flat[0]) // NODE]
        start = int(flat[0]) % TOKEN
        size = math.prod(whole.shape)
        run = _run(flat)
        if run == len(flat) == size:
            return self.shaped(whole.name, *addresses.shape)
        rows, uneven = divmod(len(flat), run)
        stride = size // rows
        if not uneven and size % rows == 0 and start + run <= stride:
            grid = flat[0] + stride * torch.arange(rows)[:, None] + torch.arange(run)
            if torch.equal(flat, grid.flatten()):
                outer = (rows,) if rows > 1 else ()
                source = self.shaped(whole.name, *outer, stride)
                part = self._part(n.Slice, source, shape=(*outer, run), start=start)
                return self.shaped(part, *addresses.shape)
        if not 1 < run < addresses.shape[-1] <= 16 * run:
            raise Irregular
        halves = [self._gather(half) for half in addresses.tensor_split([run], -1)]
        return self._part(n.Concat, *halves, shape=tuple(addresses.shape))

    def _part(self, kind: Any, *inputs: str, **fields: Any) -> str:
        """Made once, so that layers which read the same keys have the same inputs."""
        key = (kind, inputs, *fields.values())
        if key not in self.parts:
            self.parts[key] = self.emit(kind, list(inputs), **fields)
        return self.parts[key]


def pointer(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _run(flat: Tensor) -> int:
    """How many addresses at the start are consecutive."""
    breaks = (flat.diff() != 1).nonzero()
    return int(breaks[0]) + 1 if len(breaks) else len(flat)


def _tokens_first(axis: int, after: bool) -> Arrange:
    """The axis may hold heads too, either `after` the tokens or before them."""

    def arrange(x: Tensor) -> Tensor:
        if x.shape[axis] == TOKENS:
            x = x.movedim(axis, 0)
        elif after:
            x = x.unflatten(axis, (TOKENS, -1)).movedim(axis, 0)
        else:
            x = x.unflatten(axis, (-1, TOKENS)).movedim(axis + 1, 0)
        # The first axis of 1 is the batch. Another may be a single head, and stays if it can.
        for most in (2, 3, 3):
            if x.dim() > most and 1 in x.shape:
                x = x.squeeze(x.shape.index(1))
        return x if x.dim() > 1 else x[:, None]

    return arrange
