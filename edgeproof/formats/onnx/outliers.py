"""Find the inputs of a head that are too large to go through its integers.

Dettmers et al., arXiv 2208.07339.
"""

import math

import torch
import torch.nn.functional as F

from edgeproof.formats.interface import Export
from edgeproof.formats.onnx.matrix import LARGEST_BLOCK
from edgeproof.formats.onnx.precision import TOKENS, samples
from edgeproof.graph.evaluate import Evaluator
from edgeproof.quantize.layout import Scheme
from edgeproof.quantize.simulate import Simulation, head_inputs, logits_from

COLUMNS = 8
TOLERATED_KL = 0.02
"""From the head alone. Below it, the columns would not be worth their bytes."""


@torch.inference_mode()
def head_outliers(export: Export, scheme: Scheme) -> list[int]:
    graph, weights = export.graph, export.weights
    # The quantiser has left no room within a max_size.
    if export.recipe.max_size or not (head := weights.matrix(graph.head.name)):
        return []
    as_run = scheme.but(int8_activations=True, activation_group=math.gcd(head.group, LARGEST_BLOCK))
    models = Simulation(graph, weights, as_run), Evaluator(graph, weights.source)
    text = samples(export.tokenizer, graph.vocabulary, min(TOKENS, export.context))[0]
    x = head_inputs(models[1], torch.tensor([text]))[:, 1::4]
    rounded, exact = (logits_from(model, x)[0].log_softmax(-1) for model in models)
    if F.kl_div(rounded, exact, reduction="batchmean", log_target=True) <= TOLERATED_KL:
        return []
    return x[0].square().mean(0).topk(COLUMNS).indices.tolist()
