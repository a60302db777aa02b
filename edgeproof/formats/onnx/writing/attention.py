"""Rotary embeddings and fused attention over a growing cache, for left-padded batches too."""

import math
from functools import cached_property

import torch

from edgeproof.formats.onnx.writing.builder import BUFFER_VALUES, END
from edgeproof.formats.onnx.writing.plain import MASKED, Plain
from edgeproof.formats.onnx.writing.state import State
from edgeproof.graph import nodes as n

LIVE_SCORES = 4
"""Plain operators hold several copies of a chunk's scores."""
TURN = 6.28125
"""The leading bits of 2π, whose multiples are exact in fp32."""


class Sequence:
    """What the layers of one step share.

    Padding counts as positions and is hidden by a bias. Rotary embeddings and windows depend only
    on distances, so every row comes out as it would alone.

    Where the context allows more scores than fit in a WebGPU buffer, each attention is an If that
    takes such a step in chunks.
    """

    def __init__(self, state: State, tokens: str, mask: str, context: int) -> None:
        """`tokens` are those at the end of `mask`."""
        b = state.b
        graph = state.graph
        self.b = b
        self.graph = graph
        self.state = state
        self.mask = mask
        padding = b.op("Sub", torch.tensor(1.0), b.cast(mask, torch.float32))
        self.padding = b.op("Unsqueeze", padding, [1, 2])
        batch = b.op("Shape", tokens, end=1)
        self.new = b.op("Shape", tokens, start=1)
        total = b.op("Squeeze", b.op("Shape", mask, start=1))
        self.total = b.cast(total, torch.int32)
        self.last = b.op("Expand", b.cast(b.op("Sub", total, 1), torch.int32), batch)
        steps = b.op("Range", 0, b.op("Squeeze", self.new), 1)
        self.rows = b.op("Expand", steps, b.op("Shape", tokens))
        self.queries = b.op("Add", steps, b.op("Sub", total, self.new))
        self.positions = b.op("Unsqueeze", b.cast(self.queries, torch.float32), [1])
        self.tables: dict[tuple[int, torch.dtype], list[str]] = {}
        self.scales: dict[object, str] = {}
        self.biases: dict[torch.dtype, str] = {}
        self.masks: dict[tuple[int | None, float | None, torch.dtype], str] = {}
        self.long: str | None = None
        heads = max(node.shape[0] for node in graph.attentions)
        if heads * context**2 > BUFFER_VALUES:
            fit = b.op("Div", BUFFER_VALUES // heads, b.op("Size", mask))  # Queries, that is.
            self.long = b.op("Greater", self.new, fit)
            self.chunk = b.op("Max", b.op("Div", fit, LIVE_SCORES), 1)
        # A long step uses no shared bias or mask, which might not fit either.
        self.whole = b.op("Where", self.long, [1], self.new) if self.long else self.new

    @cached_property
    def real(self) -> str:
        """1 for a token and 0 for padding, [batch, new tokens, 1]."""
        return self.b.op("Unsqueeze", self.b.cast(self._new(self.mask), torch.float32), [2])

    @cached_property
    def counted(self) -> str:
        """Each new token's position in its row, without the padding, [batch, new tokens]."""
        b = self.b
        return b.op("Max", b.op("Sub", self._new(b.op("CumSum", self.mask, 1)), 1), 0)

    def factors(self, node: n.ScaleByPosition, dtype: torch.dtype) -> str:
        """[batch, new tokens, 1]."""
        b = self.b
        key = (node.starts, node.factors, dtype)
        if key not in self.scales:
            past = b.op("GreaterOrEqual", b.op("Unsqueeze", self.counted, [2]), list(node.starts))
            step = b.op("Sub", b.op("ReduceSum", b.cast(past, torch.int64), [2]), 1)
            self.scales[key] = b.op("Gather", torch.tensor(node.factors, dtype=dtype), step)
        return self.scales[key]

    def rope(self, node: n.Rope, x: str, dtype: torch.dtype) -> str:
        rotation = self.graph.rotations[node.rotation]
        key = (node.rotation, dtype)
        if key not in self.tables:
            self.tables[key] = self._table(rotation, dtype)
        settings = {"interleaved": int(rotation.interleaved)}
        turned = 2 * len(rotation.frequencies)
        if turned < node.shape[-1]:
            settings |= {"num_heads": node.shape[0], "rotary_embedding_dim": turned}
        return self.b.op("RotaryEmbedding", x, self.rows, *self.tables[key], **settings)

    def attend_to_shared(self, node: n.Attention, q: str, dtype: torch.dtype) -> str:
        """In plain operators, since the fused one would copy the cache, or need WebGPU's flash."""
        b = self.b
        plain = Plain(self.b, node, self.graph.input_shape(node, 1)[0], dtype)
        cache, stored = self.state.whole[self.graph.cache_owner(node)]
        keys, values = cache if stored == dtype else (b.cast(x, dtype) for x in cache)
        q = plain.split_heads(q)
        mask = self._mask(plain)
        if not self.long:
            return plain.attend(q, keys, values, mask)
        y = b.name("If")
        b.choose(
            self.long,
            lambda: [plain.attend_in_chunks(q, keys, values, self.padding, self.chunk)],
            lambda: [plain.attend(q, keys, values, mask)],
            [y],
            dtype,
        )
        return y

    def attend(self, node: n.Attention, q: str, k: str, v: str, dtype: torch.dtype) -> str:
        b = self.b
        heads = self.graph.input_shape(node, 1)[0]
        caches = (self.state.cache(node, kind, dtype) for kind in ("key", "value"))
        past, present = map(list, zip(*caches, strict=True))
        self.state.whole[node] = present, dtype
        plain = Plain(b, node, heads, dtype)
        # On WebGPU, GroupQueryAttention ignores `softcap` without a word.
        hiding = self._mask(plain) if node.cap else self._bias(dtype)

        def extend(names: list[str]) -> list[str]:
            for before, x, after in zip(past, (k, v), names, strict=True):
                b.node("Concat", [before, plain.split_heads(x)], [after], axis=2)
            return names

        def whole(names: list[str]) -> list[str]:
            if not node.cap:
                return [self._fused(plain, [q, k, v, *past], hiding, names), *names]
            keys, values = extend(names)
            return [plain.attend(plain.split_heads(q), keys, values, hiding), keys, values]

        def in_chunks(names: list[str]) -> list[str]:
            keys, values = extend(names)
            y = plain.attend_in_chunks(plain.split_heads(q), keys, values, self.padding, self.chunk)
            return [y, keys, values]

        if not self.long:
            return whole(present)[0]
        y = b.name("If")
        names = [b.name("cache") for _ in range(4)]
        ways = (lambda: in_chunks(names[:2]), lambda: whole(names[2:]))
        b.choose(self.long, *ways, [y, *present], dtype)
        return y

    def _new(self, rows: str) -> str:
        return self.b.op("Slice", rows, self.b.op("Neg", self.new), [END], [1])

    def _fused(self, plain: Plain, inputs: list[str], bias: str, present: list[str]) -> str:
        # A sink that takes no weight changes nothing, but keeps WebGPU off its flash kernel, which
        # gets a prompt wrong where subgroups have four threads, as on the software adapter.
        node = plain.node
        y = self.b.name("GroupQueryAttention")
        sinks = torch.full(node.shape[:1], MASKED[plain.dtype], dtype=plain.dtype)
        self.b.node(
            "GroupQueryAttention",
            [*inputs, self.last, self.total, "", "", "", bias, sinks],
            [y, *present],
            num_heads=node.shape[0],
            kv_num_heads=plain.groups,
            scale=node.scale,
            local_window_size=node.window or -1,
            smooth_softmax=1,
        )
        return y

    def _table(self, rotation: n.Rotation, dtype: torch.dtype) -> list[str]:
        """Cosines and sines of this step's positions only, [tokens, head size / 2]."""
        b = self.b
        angles = b.op("Mul", self.positions, torch.tensor(rotation.frequencies))
        # WebGPU promises accurate results only between -π and π.
        turns = b.op(
            "Floor", b.op("Add", b.op("Div", angles, torch.tensor(math.tau)), torch.tensor(0.5))
        )
        for part in (TURN, math.tau - TURN):
            angles = b.op("Sub", angles, b.op("Mul", turns, torch.tensor(part)))
        amplitude = torch.tensor(rotation.amplitude)
        return [b.cast(b.op("Mul", b.op(op, angles), amplitude), dtype) for op in ("Cos", "Sin")]

    def _bias(self, dtype: torch.dtype) -> str:
        """For padding: [batch, 1, new tokens, all tokens]."""
        b = self.b
        if dtype not in self.biases:
            bias = b.cast(b.op("Mul", self.padding, torch.tensor(MASKED[dtype])), dtype)
            self.biases[dtype] = b.op(
                "Expand", bias, b.op("Concat", [1, 1], self.whole, [1], axis=0)
            )
        return self.biases[dtype]

    def _mask(self, plain: Plain) -> str:
        b = self.b
        key = (plain.node.window, plain.node.cap, plain.dtype)
        if key not in self.masks:
            queries = b.op("Slice", self.queries, [0], self.whole)
            keys = b.op("Range", 0, b.cast(self.total, torch.int64), 1)
            self.masks[key] = plain.mask(queries, keys, self.padding)
        return self.masks[key]
