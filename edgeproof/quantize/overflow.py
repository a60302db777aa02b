"""Refuse a model whose activations do not fit a runtime that computes in fp16."""

import torch
from torch import Tensor

from edgeproof.errors import InputError
from edgeproof.graph import nodes as n
from edgeproof.graph.evaluate import Evaluator
from edgeproof.quantize.graph_network import GraphNetwork
from edgeproof.quantize.network import Network
from edgeproof.quantize.store import Weights

FP16_MAX = 65504.0
ROWS = 4
"""The largest values come at a text's first token and at delimiters, so few rows find them."""


class _PeakRecorder(Evaluator):
    """Records the largest value that each linear layer or norm reads or writes.

    Those are stored in the model's type. Inside norms and attention, GPU kernels use fp32.
    """

    def __init__(self, graph: n.Graph, weights: Weights) -> None:
        super().__init__(graph, weights.tensor)
        self.peaks: dict[str, float] = {}

    def apply(self, node: n.Node, inputs: list[Tensor], positions: Tensor) -> Tensor:
        if node is self.graph.head:
            inputs = [inputs[0][:, ::8]]  # Every position's logits would be gigabytes.
        y = super().apply(node, inputs, positions)
        if isinstance(node, n.Linear | n.Norm):
            peak = float(torch.maximum(inputs[0].abs().max(), y.abs().max()))
            self.peaks[node.name] = max(peak, self.peaks.get(node.name, 0))
        return y


def overflow_fault(peaks: dict[str, float]) -> str | None:
    """Where activations pass fp16's range, from each layer's largest. None if they stay in it."""
    layer = max(peaks, key=peaks.__getitem__)
    if peaks[layer] <= FP16_MAX:
        return None
    return (
        f"activations reach {peaks[layer]:,.0f} at {layer}, and fp16, in which GPUs run this "
        f"layout, ends at {FP16_MAX:,.0f}"
    )


def refuse_overflow(network: Network, rows: Tensor) -> None:
    assert isinstance(network, GraphNetwork)  # No format that computes in fp16 has another route.
    recorder = _PeakRecorder(network.graph, network.weights)
    for row in rows[:ROWS]:
        recorder.run(row[None].to(torch.get_default_device()))
    fault = overflow_fault(recorder.peaks)
    if fault:
        raise InputError(f"This model's {fault}. Use the awq recipe, which runs in bf16.")
