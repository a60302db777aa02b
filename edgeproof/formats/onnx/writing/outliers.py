"""Find the inputs of a head that are too large to go through its integers.

Dettmers et al., arXiv 2208.07339.
"""

import torch

from edgeproof.checks.divergence import kl_between
from edgeproof.formats.interface import Export
from edgeproof.formats.onnx.writing.matrix import block_of
from edgeproof.formats.onnx.writing.precision import TOKENS, samples
from edgeproof.graph.evaluate import Evaluator
from edgeproof.quantize.graph_network import Simulation, head_inputs, logits_from

COLUMNS = 8
TOLERATED_KL = 0.02
"""From the head alone. Below it, the columns would not be worth their bytes."""


@torch.inference_mode()
def head_outliers(export: Export) -> list[int]:
    graph = export.graph
    weights = export.weights
    # The quantiser has left no room within a max_size.
    if export.recipe.max_size or not (head := weights.matrix(graph.head.name)):
        return []
    as_run = export.scheme.but(int8_activations=True, activation_group=block_of(head))
    original = Evaluator(graph, weights.source)
    rounded = Simulation(graph, weights, as_run)
    text = samples(export.tokenizer, graph.vocabulary, min(TOKENS, export.context))[0]
    x = head_inputs(original, torch.tensor([text]))[:, 1::4]
    if kl_between(logits_from(original, x)[0], logits_from(rounded, x)[0]) <= TOLERATED_KL:
        return []
    return x[0].square().mean(0).topk(COLUMNS).indices.tolist()
