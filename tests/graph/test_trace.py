import pytest
import torch

from edgeproof.checkpoint.long_rope import settle_long_rope
from edgeproof.graph import nodes as n
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.trace import Inexpressible, trace
from tests.jobs import random_tokens
from tests.models import FAMILIES, LONG_ROPE, WINDOW, tiny_model

CONTEXT = 160
OTHERS = {
    "gpt_neox": {},  # Queries, keys and values alternate in one matrix.
    "stablelm": {},  # A head is cut, turned and joined again.
    "glm": {},  # Part of a head turns, in neighbouring pairs.
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.15},  # Positions start at 2.
    "olmo": {"clip_qkv": 1.0},  # Norms have no weight.
    "nemotron": {},  # ReLU is squared.
}


def assert_same_logits(graph, model, expected_of=None):
    tokens = torch.tensor([random_tokens(CONTEXT, seed) for seed in range(2)])
    with torch.no_grad():
        expected = (expected_of or model)(tokens).logits
        actual = Evaluator(graph, model.get_parameter).run(tokens)
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_a_graph_gives_its_models_logits_over_the_context(family):
    model = tiny_model(family, **OTHERS.get(family, {}))
    assert_same_logits(trace("tiny", model, CONTEXT), model)


@pytest.mark.parametrize(
    ("family", "windows", "cap"),
    [
        ("gemma2", [WINDOW, None], 2.0),
        ("mistral", [WINDOW, WINDOW], None),
        ("llama", [None, None], None),
    ],
)
def test_each_attention_has_its_window_and_cap(family, windows, cap):
    attentions = trace("tiny", tiny_model(family), 128).attentions
    assert [(node.window, node.cap) for node in attentions] == [(window, cap) for window in windows]


def test_layers_that_read_earlier_keys_share_their_cache():
    graph = trace("tiny", tiny_model("gemma4"), 128)
    sliding, full, *_ = graph.attentions
    assert [graph.cache_owner(node) for node in graph.attentions] == [sliding, full] * 2
    assert [node.shape for node in (sliding, full)] == [(4, 16), (4, 32)]
    assert [node.shape for node in graph.nodes[:2]] == [(64,), (4 * 32,)]


def test_a_factor_by_position_is_found_beyond_the_recorded_tokens():
    graph = trace("tiny", tiny_model("ministral3"), 100)
    node = next(each for each in graph.nodes if isinstance(each, n.ScaleByPosition))
    assert node.starts == (0, 32, 64, 96)
    assert node.factors == pytest.approx((1 + 0.5 * torch.arange(1, 5).log()).tolist())


def test_long_rope_takes_its_long_angles_in_a_context_past_its_original_length():
    settings = {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE}
    stock, model = tiny_model("phi3", **settings), tiny_model("phi3", **settings)
    assert_same_logits(trace("tiny", settle_long_rope(model, CONTEXT), CONTEXT), model, stock)
    short = settle_long_rope(tiny_model("phi3", **settings), 64)
    assert short.config.rope_parameters["short_factor"] == LONG_ROPE["short_factor"]


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}, "self_attn.*RoPE"),
        ("gemma3", {"use_bidirectional_attention": True}, r"\(Gemma3Attention\) is not causal"),
        ("gpt_oss", {"num_local_experts": 4}, "layers.0.self_attn .* `s_aux`"),
        ("llama", {"hidden_act": "mish"}, "layers.0.mlp.act_fn .* `mish`"),
        ("mixtral", {}, r"layers.0.mlp.gate \(MixtralTopKRouter\)"),
        ("gpt2", {"max_position_embeddings": 64}, "transformer.wpe .* has 64 positions"),
    ],
)
def test_what_has_no_node_is_refused_by_its_layers_name(family, changes, cause):
    with pytest.raises(Inexpressible, match=f"tiny cannot be exported faithfully.*{cause}"):
        trace("tiny", tiny_model(family, **changes), 128)


def test_an_exception_in_a_layer_is_a_refusal_and_leaves_the_model_as_it_was(monkeypatch):
    model = tiny_model("llama")
    with monkeypatch.context() as patched:
        patched.setattr(model.model.layers[1].mlp, "forward", lambda x: None + x)
        with pytest.raises(Inexpressible, match=r"model.layers.1.mlp \(LlamaMLP\) cannot be"):
            trace("tiny", model, CONTEXT)
    assert_same_logits(trace("tiny", model, CONTEXT), model)
