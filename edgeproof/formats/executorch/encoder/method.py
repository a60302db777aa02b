"""An encoder's operations as one method: a few lookups, and then one call of XNNPACK.

It takes one text, of any length up to the limit, which may be padded on the right.
"""

from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import Tensor, nn

from edgeproof.encoders.ops import BEFORE_LAST, BLOCKED, Attention, Norm, Ops, Reach, Relative, Rope
from edgeproof.formats.encoder_interface import EncoderExport
from edgeproof.formats.executorch.writing import plain
from edgeproof.formats.executorch.writing.assembler import Assembler, Value
from edgeproof.formats.executorch.writing.container import Table
from edgeproof.formats.executorch.writing.table import rows_of
from edgeproof.formats.executorch.writing.xnnpack import Subgraph
from edgeproof.records.encoding import TAGGER


class EncoderMethod(Ops[int]):
    def __init__(self, m: Assembler, export: EncoderExport) -> None:
        self.m = m
        self.x = Subgraph(m)
        self.export = export
        self.limit = export.encoding.limit
        count = 3 if export.program.has_types else 2
        self.inputs = [m.tensor(1, self.limit, dtype=torch.int64, kept=True) for _ in range(count)]
        self.length = m.number("aten::sym_size.int", self.inputs[0], 1)
        # Each of these is made once, however many layers share it.
        self._angles = cache(self._new_angles)
        self._bias = cache(self._new_bias)

    def finish(self) -> Table:
        y = self.export.program.run(self)
        shape = self.x.shape(y)
        if self.export.encoding.kind != TAGGER:
            shape = (1, shape[-1])
            y = self.x.reshape(y, shape)
        out = self.m.tensor(*shape)
        self.x.call({y: out})
        return self.m.finish(self.inputs, [out])

    def tokens(self, table: nn.Embedding) -> int:
        m = self.m
        ids = self.inputs[0]
        closing = self.export.program.reader.closing
        if closing is not None:  # react-native-executorch cuts a long text after it has added that.
            is_last = self._first(torch.arange(self.limit) == self.limit - 1)
            out = m.tensor(1, self.limit, dtype=torch.int64)
            ids = m.call("where.self_out", is_last, torch.tensor([closing]), ids, out=out)
        stored = self.export.matrix(table)
        if isinstance(stored, Tensor):
            return self.x.input(self._rows(stored, ids))
        return self.x.input(rows_of(m, stored, ids))

    def by_position(self, rows: Tensor) -> int:
        return self.x.input(self._first(rows))

    def by_type(self, rows: Tensor) -> int:
        return self.x.input(self._rows(rows, self.inputs[2]))

    def constant(self, values: Tensor) -> int:
        return self.x.constant(values)

    def add(self, x: int, y: int) -> int:
        return self.x.add(x, y)

    def mul(self, x: int, y: int) -> int:
        return self.x.mul(x, y)

    def project(self, x: int, *layers: nn.Linear) -> list[int]:
        network = self.export.network
        gain = self.export.gain(layers[0])
        x = x if gain is None else self.mul(x, self.constant(gain))
        x = plain.as_quantized(self.x, x, network.weights.gain(network.matrices[layers[0]].name))
        return [self.x.linear(x, self.export.matrix(layer), layer.bias) for layer in layers]

    def dense(self, x: int, layer: nn.Linear) -> int:
        return self.x.linear(x, layer.weight, layer.bias)

    def split(self, x: int, sizes: Sequence[int]) -> list[int]:
        return [self.x.slice(x, sum(sizes[:at]), size) for at, size in enumerate(sizes)]

    def norm(self, x: int, norm: Norm) -> int:
        y = plain.normalized(self.x, norm, x, norm.gain)
        return y if norm.bias is None else self.add(y, self.constant(norm.bias))

    def activation(self, x: int, kind: str) -> int:
        return plain.activated(self.x, kind, x)

    def attend(
        self, q: int, k: int, v: int, attention: Attention, relative: Relative[int] | None = None
    ) -> int:
        assert not relative
        x = self.x
        shape = x.shape(q)
        size = attention.size
        shared = attention.key_heads
        q, k, v = (x.reshape(y, (1, self.limit, x.shape(y)[-1] // size, size)) for y in (q, k, v))
        if attention.norms:
            q, k = map(self.norm, (q, k), attention.norms)
        if attention.rope:
            q, k = (self._turned(y, attention.rope) for y in (q, k))
        q = x.mul(q, x.constant(attention.scale))
        grouped = x.reshape(q, (self.limit, shared, attention.heads // shared, size), free=0)
        k, v = (x.transpose(y, 2, 0, 1, 3) for y in (k, v))
        # [shared, heads // shared, queries, keys]
        scores = x.matmul(x.transpose(grouped, 1, 2, 0, 3), k, transposed=True)
        weights = x.unary(
            "Softmax", x.add(scores, self._bias(attention.reach, attention.by_distance))
        )
        return x.reshape(x.transpose(x.matmul(weights, v), 2, 0, 1, 3), shape)

    def pool(self, x: int, modes: Sequence[str]) -> int:
        parts = [self._masked(x) if mode == "max" else self._weighed(x, mode) for mode in modes]
        if "max" in modes:  # XNNPACK has no maximum over an axis, so its call ends here.
            outs = [self.m.tensor(*self.x.shape(part)) for part in parts]
            self.x.call(dict(zip(parts, outs, strict=True)))
            self.x = Subgraph(self.m)
            rows = (
                self.m.call("amax.out", each, [1], True, out=self.m.tensor(1, 1, each.shape[2]))
                for each in outs
            )
            parts = list(map(self.x.input, rows))
            parts[0] = self.x.mul(parts[0], self.x.constant(1.0))  # An input cannot be an output.
        joined = parts[0]
        for part in parts[1:]:
            joined = self.x.concat(joined, part)
        return joined

    def _first(self, rows: Tensor) -> Value:
        """As many of its rows as the text has tokens: [limit, ...] -> [1, tokens, ...]."""
        return self.m.cut(self.m.constant(rows[None]), 1, 0, self.length, self.limit)

    def _rows(self, table: Tensor, indices: Value) -> Value:
        out = self.m.tensor(*indices.shape, table.shape[1])
        return self.m.call("embedding.out", table, indices, -1, False, False, out=out)

    @cached_property
    def _mask(self) -> int:
        """[1, 1, tokens]: 1 for a token, and 0 for padding."""
        floats = self.m.call(
            "_to_copy.out", self.inputs[1], False, None, out=self.m.tensor(1, self.limit)
        )
        return self.x.reshape(self.x.input(floats), (1, 1, self.limit), free=2)

    @cached_property
    def _counts(self) -> int:
        """[1, 1, tokens]: 1, 2, 3 and so on."""
        counts = self._first(torch.arange(1.0, self.limit + 1))
        return self.x.reshape(self.x.input(counts), (1, 1, self.limit), free=2)

    def _blocked(self, excess: int) -> int:
        """Nothing where a whole number is 0 or less, and `BLOCKED` where it is more."""
        return self.x.mul(plain.clamped(self.x, excess, 0, 1), self.x.constant(BLOCKED))

    def _new_bias(self, reach: Reach, by_distance: Tensor | None) -> int:
        x = self.x
        bias = self._blocked(x.sub(x.constant(1.0), self._mask))
        if reach != Reach():
            ahead = x.sub(self._counts, x.transpose(self._counts, 0, 2, 1))  # [1, queries, keys]
            for sign, most in ((1.0, reach.ahead), (-1.0, reach.behind)):
                if most is not None:
                    excess = x.sub(x.mul(ahead, x.constant(sign)), x.constant(float(most)))
                    bias = x.add(bias, self._blocked(excess))
        if by_distance is None:
            return bias
        places = torch.arange(self.limit)
        keys = self._first(places + self.limit - 1)
        index = self.m.tensor(1, self.limit, self.limit, dtype=torch.int64)
        self.m.call("sub.out", keys, self._first(places[:, None]), 1, out=index)
        return x.add(x.transpose(x.input(self._rows(by_distance, index)), 3, 0, 1, 2), bias)

    def _new_angles(self, rope: Rope) -> tuple[int, int]:
        """Their cosines and sines, [1, tokens, 1, head size / 2]."""
        m = self.m
        shape = (1, self.limit, 1, len(rope.frequencies))
        positions = self._first(torch.arange(float(self.limit))[:, None, None])
        angles = m.call("mul.out", positions, rope.frequencies, out=m.tensor(*shape))
        waves = (m.call(f"{name}.out", angles, out=m.tensor(*shape)) for name in ("cos", "sin"))
        cos, sin = (self.x.mul(self.x.input(each), self.x.constant(rope.factor)) for each in waves)
        return cos, sin

    def _turned(self, y: int, rope: Rope) -> int:
        x = self.x
        cos, sin = self._angles(rope)
        first, second = self.split(y, [len(rope.frequencies)] * 2)
        return x.concat(
            x.sub(x.mul(first, cos), x.mul(second, sin)),
            x.add(x.mul(second, cos), x.mul(first, sin)),
        )

    def _masked(self, y: int) -> int:
        x = self.x
        return x.add(y, x.transpose(self._blocked(x.sub(x.constant(1.0), self._mask)), 0, 2, 1))

    def _weighed(self, y: int, mode: str) -> int:
        x = self.x
        mask = self._mask
        weights = x.mul(mask, self._counts) if mode == "weightedmean" else mask
        if mode in ("cls", "lasttoken", BEFORE_LAST):
            chosen = x.constant(1.0) if mode == "cls" else x.matmul(mask, mask, transposed=True)
            if mode == BEFORE_LAST:
                chosen = plain.clamped(x, x.sub(chosen, x.constant(1.0)), 1, None)
            away = x.unary("Abs", x.sub(self._counts, chosen))
            weights = plain.clamped(x, x.sub(x.constant(1.0), away), 0, None)
        total = x.matmul(weights, mask, transposed=True)
        divisor = x.unary("SquareRoot", total) if mode == "mean_sqrt_len_tokens" else total
        return x.binary("Div", x.matmul(weights, y), divisor)
