import pytest

from edgeproof.errors import InputError
from edgeproof.graph.trace import trace
from tests.models import WINDOW, tiny_model


@pytest.mark.parametrize(
    ("family", "windows", "cap"),
    [
        ("gemma2", [WINDOW, None], 2.0),
        ("mistral", [WINDOW, WINDOW], None),
        ("llama", [None, None], None),
    ],
)
def test_window_and_cap_come_from_the_attention_call(family, windows, cap):
    attentions = trace("tiny", tiny_model(family), 128).attentions
    assert [(node.window, node.cap) for node in attentions] == [(window, cap) for window in windows]


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}, "RoPE"),
        ("phi3", {"partial_rotary_factor": 0.5}, "RoPE"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("gpt_oss", {"num_local_experts": 4}, "s_aux"),
        ("llama", {"hidden_act": "relu"}, "relu"),
        ("mixtral", {}, "it uses"),
    ],
)
def test_what_cannot_be_exported_faithfully_is_refused_by_name(family, changes, cause):
    with pytest.raises(InputError, match=f"tiny cannot be exported faithfully.*{cause}"):
        trace("tiny", tiny_model(family, **changes), 128)
