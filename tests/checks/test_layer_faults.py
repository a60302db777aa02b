"""A fault in each kind of layer beyond attention, in a real file, fails the gate that is for it."""

import pytest
import torch

from edgeproof.checkpoint.long_rope import settle_long_rope
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.generation import check_generation
from edgeproof.checks.long_context import check_long_context
from edgeproof.checks.parity import check_parity
from edgeproof.checks.reference import Reference, write_reference
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing.state import States
from edgeproof.graph import nodes as n
from tests.checks.test_gates import bare, failures
from tests.models import tiny_model

CONTEXT = 128


@pytest.fixture(scope="module")
def failed(tiny, tmp_path_factory):
    """The checks of one gate that a family's file fails, in the 8-bit budget."""
    references, tokenizer = {}, Tokenizer(tiny())

    @torch.no_grad()
    def check(family, gate, change=lambda graph: graph, original=None):
        if family not in references:
            model, folder = original or tiny_model(family), tmp_path_factory.mktemp("reference")
            write_reference(model, tokenizer, CONTEXT, None, folder)
            references[family] = Reference(folder, model)
        file = bare(tmp_path_factory.mktemp("file"), tiny_model(family), change)
        runner, reference = PteRunner(file, CONTEXT), references[family]
        gates = {
            "parity": lambda: check_parity(runner, reference, tokenizer),
            "long-context": lambda: check_long_context(runner, reference),
            "generation": lambda: check_generation(lambda: runner, reference, tokenizer),
        }
        return failures(gates[gate](), "8bit")

    return check


def each(kind, change):
    def changed(graph):
        nodes = [change(graph, node) if isinstance(node, kind) else node for node in graph.nodes]
        return n.Graph(nodes=nodes, rotations=graph.rotations)

    return changed


def first_layers_embedding(graph, node):
    return node.but(start=0)


def keys_before_their_rotation(graph, node):
    q, k, v = node.inputs
    shares = graph.cache_owner(node) is not node
    return node.but(inputs=(q, graph.by_name[k].inputs[0], v)) if shares else node


def pairs_too_far_apart(graph):
    (rotation,) = graph.rotations
    padded = rotation.but(frequencies=(*rotation.frequencies, 0, 0, 0, 0))
    return n.Graph(nodes=graph.nodes, rotations=[padded])


FAULTS = {
    "per-layer embeddings": ("gemma4", each(n.Slice, first_layers_embedding)),
    "shared keys": ("gemma4", each(n.Attention, keys_before_their_rotation)),
    "partial rotation": ("qwen3_5", pairs_too_far_apart),
    "learned positions": ("gpt2", each(n.EmbedPosition, lambda _, node: node.but(offset=1))),
    "layer norm": ("gpt2", each(n.Norm, lambda _, node: node.but(centred=False))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_layer_fails_parity(failed, fault):
    family, change = FAULTS[fault]
    assert {"mean KL", "top-1 agreement"} & set(failed(family, "parity", change))


def test_queries_not_scaled_by_position_fail_from_where_the_factor_starts(failed):
    change = each(n.ScaleByPosition, lambda _, node: node.but(factors=[1.0] * len(node.starts)))
    check = failed("ministral3", "long-context", change)["KL over the whole context"]
    assert 32 <= check.first_bad_position < 64


def test_short_angles_in_a_long_context_fail(failed):
    original = settle_long_rope(tiny_model("phi3"), 4096)
    assert "KL over the whole context" in failed("phi3", "long-context", original=original)


STATE_FAULTS = {
    "emptied at each step": ("emptying", True, "long-context", "KL over the whole context"),
    "never emptied": ("emptying", False, "generation", "from a fresh to a later conversation"),
    "not restored": ("loading", False, "generation", "after going back in a conversation"),
}


@pytest.mark.parametrize("fault", STATE_FAULTS)
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_a_mishandled_state_fails(failed, monkeypatch, family, fault):
    (flag, value, gate, name), open_chunk = STATE_FAULTS[fault], States.open_chunk

    def faulty(states, start, end):
        open_chunk(states, start, end)
        setattr(states, flag, states.m.value(value))

    monkeypatch.setattr(States, "open_chunk", faulty)
    assert [check for check in failed(family, gate) if check.endswith(name)]
