"""The inputs and outputs that carry a text from step to step, as Transformers.js names them."""

import torch

from edgeproof.formats.onnx.writing import wasm
from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.graph import nodes as n


def layers(graph: n.Graph) -> dict[n.Mixer, int]:
    """Each mixer's layer. A delta rule is in that of the convolution before it."""
    found: dict[n.Mixer, int] = {}
    layer = -1
    last = None
    for node in graph.mixers:
        layer += not (isinstance(node, n.DeltaRule) and isinstance(last, n.Convolve))
        found[node] = layer
        last = node
    return found


class State:
    def __init__(self, b: Builder, graph: n.Graph, switched: bool) -> None:
        self.b = b
        self.graph = graph
        self.layers = layers(graph)
        self.switch: wasm.Switch | None = None
        if switched:
            last = max(map(graph.cache_owner, graph.attentions), key=self.layers.__getitem__)
            name = f"past_key_values.{self.layers[last]}.value"
            self.switch = wasm.Switch(b, name, graph.input_shape(last, 2)[-1])
        self.waiting: tuple[str, str] | None = None
        self.whole: dict[n.Attention, tuple[list[str], torch.dtype]] = {}
        """Each cache's keys and values after this step, for the attentions that share it."""

    def cache(self, node: n.Attention, kind: str, dtype: torch.dtype) -> tuple[str, str]:
        """The keys or values before this step, and the name to give them after it."""
        b = self.b
        layer = self.layers[node]
        switch = self.switch
        heads, size = self.graph.input_shape(node, 1)
        past = f"past_key_values.{layer}.{kind}"
        present = f"present.{layer}.{kind}"
        last = wasm.DIMENSION if switch and switch.cache == past else size
        b.input(past, dtype, "batch_size", heads, "past_sequence_length", last)
        b.output(present, dtype, "batch_size", heads, "total_sequence_length", last)
        if not switch or last == size:
            return past, present
        self.waiting = (b.name("cache"), present)
        return switch.narrowed(), self.waiting[0]

    def fixed(self, node: n.Mixer, kind: str, *shape: int) -> tuple[str, str]:
        """The same for an fp32 state of one size, which starts as zeros."""
        b = self.b
        name = f"{kind}.{self.layers[node]}"
        past = b.input(f"past_{name}", torch.float32, "batch_size", *shape)
        return past, b.output(f"present_{name}", torch.float32, "batch_size", *shape)

    def close(self) -> None:
        if self.switch and self.waiting:
            self.switch.widen(*self.waiting)
