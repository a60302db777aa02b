"""Choose the nodes that can compute in fp16, from the ranges that they reach in fp32."""

from importlib.resources import files

import torch
from torch import Tensor

from edgeproof.checkpoint.matmul import ROWS
from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.formats.interface import Export
from edgeproof.graph import nodes as n
from edgeproof.graph.evaluate import Evaluator
from edgeproof.quantize.overflow import FP16_MAX
from edgeproof.quantize.store import Weights

MARGIN = 16
"""Four times the gate's default headroom, since other text reaches higher than the samples do."""
TOKENS = 256


class Peaks(Evaluator):
    """Records the largest magnitude that each node reads, holds or writes."""

    def __init__(self, graph: n.Graph, weights: Weights) -> None:
        super().__init__(graph, weights.tensor)
        self.weights = weights
        self.peaks = {node.name: torch.tensor(0.0) for node in graph.nodes}

    def note(self, node: n.Node, *values: Tensor) -> None:
        for value in values:
            self.peaks[node.name] = self.peaks[node.name].maximum(value.abs().max().float())

    def apply(self, node: n.Node, inputs: list[Tensor], positions: Tensor) -> Tensor:
        if node is self.graph.head:
            inputs = [inputs[0][:, ::8]]  # Every position's logits would be gigabytes.
        y = super().apply(node, inputs, positions)
        self.note(node, y, *(x for x in inputs if x.is_floating_point()))
        if isinstance(node, n.Norm) and node.weight:
            self.note(node, self.weight(node.weight))
        if isinstance(node, n.Attention):  # A kernel may hold scores before it scales them.
            q, k = (x.transpose(1, 2) for x in inputs[:2])
            self.note(node, q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT)
        return y

    def linear(self, node: n.Linear, x: Tensor) -> Tensor:
        """With the quantised weights, since AWQ moves scale between them and the activations."""
        matrix = self.weights.matrix(node.name)
        if matrix is None:
            return super().linear(node, x)
        spans = (slice(start, start + ROWS) for start in range(0, node.shape[0], ROWS))
        return torch.cat([x @ matrix.rows(span).dequantize().T for span in spans], -1)


def samples(tokenizer: Tokenizer, vocabulary: int, length: int) -> list[list[int]]:
    """Text, a chat, and random tokens. The largest values come at BOS and other delimiters."""
    text = (files(__package__) / "ranges.txt").read_text(encoding="utf-8")
    question, _, answer = text.partition("\n\n")
    noise = torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    chat = tokenizer.chat([user(question), assistant(answer)], answer=False)
    return [ids[:length] for ids in (tokenizer.opening(answer), chat, noise.tolist())]


@torch.inference_mode()
def half_nodes(export: Export) -> set[str]:
    peaks = Peaks(export.graph, export.weights)
    for tokens in samples(export.tokenizer, export.graph.vocabulary, min(TOKENS, export.context)):
        peaks.run(torch.tensor([tokens]))
    safe = {name for name, peak in peaks.peaks.items() if peak * MARGIN <= FP16_MAX}
    return safe - {node.name for node in export.graph.nodes if _needs_fp32(node)}


def _needs_fp32(node: n.Node) -> bool:
    """A state adds up its rounding errors, and the others meet values too small for fp16."""
    if isinstance(node, n.Activation):
        return node.kind in ("softplus", "square", "sqrt", "rsqrt")
    return isinstance(node, n.Convolve | n.DeltaRule | n.Mean | n.Div | n.Clamp)
