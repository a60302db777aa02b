"""The operations in torch, over packed rows, with the quantiser's kernels for the matrices."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgeproof.encoders.ops import BEFORE_LAST, BLOCKED, Attention, Norm, Ops, Relative, Rope
from edgeproof.encoders.packing import Unpacked
from edgeproof.quantize.inventory import Matrix
from edgeproof.quantize.network import Kernels

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class Evaluation(Ops[Tensor]):
    """A pooled value is [1, texts, width]."""

    def __init__(
        self,
        rows: Tensor,
        kernels: Kernels,
        matrices: Mapping[nn.Module, Matrix],
        gains: Mapping[str, Tensor],
    ) -> None:
        self.rows = Unpacked.of(rows)
        self.kernels = kernels
        self.matrices = matrices
        self.gains = gains
        places = torch.arange(rows.shape[1])
        self.distances = places - places[:, None]  # [queries, keys]

    def tokens(self, table: nn.Embedding) -> Tensor:
        return self.kernels.lookup(self.matrices[table], self.rows.ids)

    def by_position(self, rows: Tensor) -> Tensor:
        return rows[self.rows.positions]

    def by_type(self, rows: Tensor) -> Tensor:
        return rows[self.rows.types]

    def constant(self, values: Tensor) -> Tensor:
        return values

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def project(self, x: Tensor, *layers: nn.Linear) -> list[Tensor]:
        gain = self.gains.get(self.matrices[layers[0]].name)
        if gain is not None:
            x = x * gain
        products = [self.kernels.linear(self.matrices[layer], x) for layer in layers]
        pairs = zip(products, layers, strict=True)
        return [y if layer.bias is None else y + layer.bias for y, layer in pairs]

    def dense(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return F.linear(x, layer.weight, layer.bias)

    def split(self, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        return list(x.split(list(sizes), -1))

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centred:
            return F.layer_norm(x, norm.gain.shape, norm.gain, norm.bias, norm.eps)
        return F.rms_norm(x, list(norm.gain.shape), norm.gain, norm.eps)

    def activation(self, x: Tensor, kind: str) -> Tensor:
        return ACTIVATIONS[kind](x)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention: Attention,
        relative: Relative[Tensor] | None = None,
    ) -> Tensor:
        def by_head(x: Tensor) -> Tensor:
            """[rows, heads, tokens, size]."""
            return x.view(*x.shape[:2], -1, attention.size).transpose(1, 2)

        q, k, v = map(by_head, (q, k, v))
        if attention.norms:
            q, k = map(self.norm, (q, k), attention.norms)
        if attention.rope:
            q, k = (self._turned(x, attention.rope) for x in (q, k))
        bias = self._bias(attention)
        if relative:
            index = self._by_distance(relative.buckets).expand(*q.shape[:2], -1, -1)
            to_positions = (q @ by_head(relative.keys).mT).gather(-1, index)
            from_positions = (by_head(relative.queries) @ k.mT).gather(-2, index)
            bias = bias + attention.scale * (to_positions + from_positions)
        y = F.scaled_dot_product_attention(q, k, v, bias, scale=attention.scale, enable_gqa=True)
        return y.transpose(1, 2).flatten(2)

    def pool(self, x: Tensor, modes: Sequence[str]) -> Tensor:
        lengths = self.rows.texts.flatten().bincount().tolist()
        texts = x.flatten(0, 1).split(lengths)
        vectors = [torch.cat([pooled(text, mode) for mode in modes]) for text in texts]
        return torch.stack(vectors)[None]

    def _turned(self, x: Tensor, rope: Rope) -> Tensor:
        angles = self.rows.positions[:, None, :, None] * rope.frequencies
        cos = rope.factor * angles.cos()
        sin = rope.factor * angles.sin()
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def _bias(self, attention: Attention) -> Tensor:
        """[rows, 1 or heads, queries, keys]."""
        texts = self.rows.texts[:, None]
        blocked = texts[..., None] != texts[..., None, :]
        if attention.reach.behind is not None:
            blocked = blocked | (-self.distances > attention.reach.behind)
        if attention.reach.ahead is not None:
            blocked = blocked | (self.distances > attention.reach.ahead)
        if attention.by_distance is None:
            return BLOCKED * blocked
        return BLOCKED * blocked + self._by_distance(attention.by_distance).permute(2, 0, 1)

    def _by_distance(self, table: Tensor) -> Tensor:
        """A row may be longer than the limit, though no text is."""
        return table[(self.distances + len(table) // 2).clamp(0, len(table) - 1)]


def pooled(tokens: Tensor, mode: str) -> Tensor:
    """One text's vector: [tokens, width] -> [width]."""
    if mode == "max":
        return tokens.amax(0)
    if mode == "weightedmean":
        weights = torch.arange(1.0, len(tokens) + 1)
        return weights / weights.sum() @ tokens
    if mode == "mean":
        return tokens.mean(0)
    if mode == "mean_sqrt_len_tokens":
        return tokens.sum(0) / torch.tensor(len(tokens)).sqrt()
    return tokens[{"cls": 0, "lasttoken": -1, BEFORE_LAST: -min(2, len(tokens))}[mode]]
