"""What each operation means, in torch. Values are [batch, tokens, *node.shape]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from edgeproof.checkpoint.matmul import widened_matmul
from edgeproof.graph import nodes as n
from edgeproof.graph.delta import delta_rule

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
}


def normalize(x: Tensor, eps: float, centred: bool) -> Tensor:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def rotate(x: Tensor, rotation: n.Rotation, positions: Tensor) -> Tensor:
    size = 2 * len(rotation.frequencies)
    if size < x.shape[-1]:
        return torch.cat((rotate(x[..., :size], rotation, positions), x[..., size:]), -1)
    frequencies = torch.tensor(rotation.frequencies, device=x.device)
    angles = positions[:, None, None].float() * frequencies  # [S, 1, D/2]
    cos = angles.cos() * rotation.amplitude
    sin = angles.sin() * rotation.amplitude
    a, b = (x[..., 0::2], x[..., 1::2]) if rotation.interleaved else x.chunk(2, -1)
    pairs = (a * cos - b * sin, b * cos + a * sin)
    return torch.stack(pairs, -1 if rotation.interleaved else -2).flatten(-2)


def attend(node: n.Attention, q: Tensor, k: Tensor, v: Tensor, distance: Tensor) -> Tensor:
    """`distance[i, j]` is query i's position minus key j's."""
    visible = (distance >= 0) & (distance < node.window) if node.window else distance >= 0
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, heads, tokens, D]
    if node.cap is None:
        y = F.scaled_dot_product_attention(q, k, v, visible, scale=node.scale, enable_gqa=True)
        return y.transpose(1, 2)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.tanh(q @ k.mT * (node.scale / node.cap)) * node.cap
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def convolve(padded: Tensor, weight: Tensor) -> Tensor:
    """`padded` is [batch, taps - 1 + tokens, channels]: the earlier inputs come first."""
    return F.conv1d(padded.mT, weight.float(), groups=len(weight)).mT


def rows_for(node: n.Embed, tokens: Tensor) -> Tensor:
    return torch.where(tokens < node.rows, tokens, 0)


def places_for(node: n.EmbedPosition, tokens: Tensor, positions: Tensor) -> Tensor:
    if not node.spread:
        return positions + node.offset
    # By its tokens, so that a text has one place in any batch. A quarter lie at each end.
    room = max(node.rows - node.offset - len(positions), 0)
    shift = (tokens.sum(1, keepdim=True) % (2 * room + 1) - room // 2).clamp(0, room)
    return positions + node.offset + shift * (positions > 0)  # Attention rests on the first.


class Evaluator:
    """Runs a graph without a cache. Subclasses change how it embeds, multiplies or mixes."""

    def __init__(self, graph: n.Graph, weight: Callable[[str], Tensor]) -> None:
        self.graph = graph
        self.weight = weight

    def run(
        self, tokens: Tensor, positions: Tensor | None = None, stop: int | None = None
    ) -> Tensor:
        """The logits, or the value of the node before `stop`."""
        values = {"tokens": tokens}
        self.advance(values, 0, stop, positions)
        return values[self.graph.nodes[:stop][-1].name]

    def advance(
        self,
        values: dict[str, Tensor],
        start: int,
        stop: int | None,
        positions: Tensor | None = None,
    ) -> None:
        """Run some of the nodes, adding their values and dropping those that are finished with."""
        if positions is None:
            first = next(iter(values.values()))
            positions = torch.arange(first.shape[1], device=first.device)
        for index, node in enumerate(self.graph.nodes[start:stop], start):
            values[node.name] = self.apply(node, [values[name] for name in node.inputs], positions)
            for name in node.inputs:
                if self.graph.last_use[name] == index:
                    values.pop(name, None)

    def apply(self, node: n.Node, inputs: list[Tensor], positions: Tensor) -> Tensor:
        x = inputs[0]
        match node:
            case n.Embed():
                return self.embed(node, rows_for(node, x))
            case n.EmbedPosition():
                rows = F.embedding(places_for(node, x, positions), self.weight(node.weight))
                return rows.float().expand(len(x), -1, -1)
            case n.Linear():
                return self.biased(node, self.linear(node, x))
            case n.Norm():
                gain = node.offset + (self.weight(node.weight).float() if node.weight else 0)
                return self.biased(node, normalize(x, node.eps, node.centred) * gain)
            case n.Rope():
                return rotate(x, self.graph.rotations[node.rotation], positions)
            case n.Attention():
                return self.attention(node, x, inputs[1], inputs[2], positions)
            case n.Convolve():
                return self.biased(node, self.convolution(node, x, positions))
            case n.DeltaRule():
                return self.delta_rule(node, inputs, positions)
            case n.Activation():
                return ACTIVATIONS[node.kind](x)
            case n.Clamp():
                return x.clamp(node.low, node.high)
            case n.Add():
                return x + inputs[1]
            case n.Mul():
                return x * inputs[1]
            case n.Div():
                return x / inputs[1]
            case n.Mean():
                return x.mean(-1, keepdim=True)
            case n.Affine():
                x = x * torch.tensor(node.gain, device=x.device) if node.gain else x
                return x + torch.tensor(node.shift, device=x.device) if node.shift else x
            case n.Scale():
                return x * node.factor
            case n.ScaleByPosition():
                step = (positions[:, None] >= torch.tensor(node.starts, device=x.device)).sum(1) - 1
                factors = torch.tensor(node.factors, device=x.device)[step]
                return x * factors.view(-1, *[1] * len(node.shape))
            case n.Reshape():
                return x.reshape(*x.shape[:2], *node.shape)
            case n.Slice():
                return x.narrow(-1, node.start, node.shape[-1])
            case n.Concat():
                return torch.cat(inputs, -1)

    def biased(self, node: n.Linear | n.Norm | n.Convolve, y: Tensor) -> Tensor:
        return y + self.weight(node.bias).float() if node.bias else y

    def embed(self, node: n.Embed, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight(node.weight)).float()

    def linear(self, node: n.Linear, x: Tensor) -> Tensor:
        return widened_matmul(x, self.weight(node.weight))

    def attention(
        self, node: n.Attention, q: Tensor, k: Tensor, v: Tensor, positions: Tensor
    ) -> Tensor:
        return attend(node, q, k, v, positions[:, None] - positions)

    def convolution(self, node: n.Convolve, x: Tensor, positions: Tensor) -> Tensor:
        return convolve(F.pad(x, (0, 0, node.taps - 1, 0)), self.weight(node.weight))

    def delta_rule(self, node: n.DeltaRule, inputs: list[Tensor], positions: Tensor) -> Tensor:
        return delta_rule(*inputs)
