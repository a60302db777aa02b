"""How large a model's values get, for the runtimes that would hold them in fp16."""

from collections.abc import Mapping
from functools import partial
from importlib.resources import files

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from edgeproof.checkpoint.tokenizer import Tokenizer, assistant, user
from edgeproof.checks.original import final_states
from edgeproof.checks.probes import passage
from edgeproof.formats.interface import Export
from edgeproof.graph import nodes as n
from edgeproof.graph.evaluate import Evaluator
from edgeproof.quantize.overflow import FP16_MAX
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.simulate import multiply
from edgeproof.quantize.store import Weights

MARGIN = 16
"""Four times the gate's default headroom, since other text reaches higher than the samples do."""
SAMPLE_TOKENS = 256
PROBE_TOKENS = 128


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
        gain = self.weights.gain(node.name)
        if gain is not None:
            self.note(node, x * gain)
            x = rotate(x * gain)
        return multiply(x, matrix)


def samples(tokenizer: Tokenizer, vocabulary: int, length: int) -> list[list[int]]:
    """Text, a chat, and random tokens. The largest values come at BOS and other delimiters."""
    text = (files(__package__) / "ranges.txt").read_text(encoding="utf-8")
    question, _, answer = text.partition("\n\n")
    noise = torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(0))
    chat = tokenizer.chat([user(question), assistant(answer)], answer=False)
    return [ids[:length] for ids in (tokenizer.opening(answer), chat, noise.tolist())]


@torch.inference_mode()
def nodes_in_range(export: Export) -> set[str]:
    """The nodes whose values stay well inside fp16's range."""
    peaks = Peaks(export.graph, export.weights)
    length = min(SAMPLE_TOKENS, export.context)
    for tokens in samples(export.tokenizer, export.graph.vocabulary, length):
        peaks.run(torch.tensor([tokens]))
    return {name for name, peak in peaks.peaks.items() if peak * MARGIN <= FP16_MAX}


def probe_texts(source: Tokenizer) -> list[list[int]]:
    """What a gate measures the range on. No writer has seen them."""
    question, answer = passage("chat").strip().split("\n")
    chat = source.chat([user(question), assistant(answer)], answer=False)
    texts = [source.opening(passage(name)) for name in ("prose", "code", "languages")]
    return [*texts, source.ending(chat, PROBE_TOKENS)]


def input_peaks(
    model: PreTrainedModel, modules: Mapping[str, nn.Module], texts: list[list[int]]
) -> dict[str, float]:
    """The largest input of each of these modules of the original, by its name."""
    peaks: dict[str, float] = {}

    def record(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # No token may have been routed to an expert.
        if inputs and inputs[0].numel() and inputs[0].is_floating_point():
            peaks[name] = max(float(inputs[0].abs().max()), peaks.get(name, 0))

    hooks = [
        module.register_forward_pre_hook(partial(record, name)) for name, module in modules.items()
    ]
    for tokens in texts:
        final_states(model, tokens[:PROBE_TOKENS])
    for hook in hooks:
        hook.remove()
    return peaks
