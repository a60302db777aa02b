"""Record transformers' own forward pass as a graph. Nothing here knows a model family.

An operation with no node is an error only if the logits depend on it.
"""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from edgeproof.errors import InputError
from edgeproof.graph import nodes as n
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.layers import Recorder
from edgeproof.graph.ledger import TOKENS, Unsupported


class Inexpressible(InputError):
    """The direct writers cannot take this model."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} cannot be exported faithfully: {cause}.")
        self.cause = cause


@torch.no_grad()
def trace(name: str, model: PreTrainedModel, context: int) -> n.Graph:
    """The model's graph, confirmed against the model on other tokens of another length."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.vocab_size
    tokens = torch.randint(vocabulary, (1, 3 * TOKENS), generator=generator)
    tokens[0, -1] = vocabulary - 1  # It is past the end of any shorter table.
    recorder = Recorder(model, tokens[:, -TOKENS:].clone(), context)
    try:
        with recorder.attached():
            logits = model(input_ids=recorder.tokens, use_cache=False).logits
        graph = _graph(recorder, logits)
        expected = model(input_ids=tokens, use_cache=False).logits
        actual = Evaluator(graph, model.get_parameter).run(tokens)
        if not (actual - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise Unsupported("gives other logits than its recorded graph")
    except Unsupported as fault:
        raise Inexpressible(name, f"{fault.layer or recorder.layers[-1]} {fault}") from None
    except MemoryError:
        raise
    except Exception as error:  # A model's own code may raise anything at what the recorder gives.
        raise Inexpressible(name, f"{recorder.layers[-1]} cannot be recorded") from error
    return graph


def _graph(recorder: Recorder, logits: Tensor) -> n.Graph:
    needed = {recorder.ledger.read(logits)[0]}
    kept = []
    for node in reversed(recorder.ledger.nodes):
        if node.name in needed:
            needed.update(node.inputs)
            kept.append(node)
    kept.reverse()
    tables = [
        node for kind in (n.Embed, n.EmbedPosition) for node in kept if isinstance(node, kind)
    ]
    others = [node for node in kept if not isinstance(node, n.Embed | n.EmbedPosition)]
    graph = n.Graph(nodes=(*tables, *others), rotations=tuple(recorder.rotations))
    if not graph.attentions:
        raise Unsupported("has no layer that uses transformers' attention interface")
    if graph.head.shape != graph.nodes[-1].shape or graph.vocabulary > graph.embedding.rows:
        raise Unsupported("does not end in one linear layer over its vocabulary")
    return graph
