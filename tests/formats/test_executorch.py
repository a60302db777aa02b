from itertools import product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeproof.config.recipe import Recipe
from edgeproof.errors import RunnerError
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.executorch.writing import attention, rotary
from edgeproof.formats.executorch.writing.lower import write_pte
from edgeproof.graph.trace import trace
from edgeproof.quantize.graph_network import GraphNetwork, Simulation
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.rotation import rotate
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import REMAINDER, Weights
from tests.jobs import assert_ring_refuses, largest_kl, largest_kl_with_returns, random_tokens
from tests.models import FAMILIES, tiny_model
from tests.quantize.networks import scheme

UNLISTED = ["granite", "olmo2", "smollm3"]
STATEFUL = ["lfm2", "qwen3_5"]


def pte(folder, model, context=128, chunk=24, ring_cache=False, cache_bits=32):
    graph, weights = trace("tiny", model, context), Weights(model.get_parameter, folder)
    write_pte(
        folder / "model.pte", graph, weights, context, chunk, 2, [1, 4], ring_cache, cache_bits
    )
    return PteRunner(folder / "model.pte", context)


@pytest.fixture(params=["products", "fused"])
def kernel(request, monkeypatch):
    """A tiny model never outgrows the products by itself."""
    if request.param == "fused":
        monkeypatch.setattr(attention, "SCRATCH_FLOATS", 0)
        monkeypatch.setattr(attention, "FEW_KEY_HEADS", 0)


@pytest.mark.parametrize(
    ("family", "kernel"),
    [(family, "products") for family in [*FAMILIES, *UNLISTED]]
    + [(family, "fused") for family in ("gemma3", "gemma4", "llama", "mistral", "qwen3")],
    indirect=["kernel"],
)
def test_fp32_matches_transformers_in_steps_of_any_size(tmp_path, family, kernel):
    model = tiny_model(family).requires_grad_(False)
    runner = pte(tmp_path, model)
    for seed, steps in enumerate(([1], [128], [16], [17, 1, 15], [3, 50, 1, 1, 7])):
        assert largest_kl(runner, model, random_tokens(128, seed), steps) < 1e-9


@pytest.mark.parametrize("family", ["gemma3", "gemma2"])
def test_past_1024_tokens_with_a_window_over_one_kernel_block(tmp_path, family, kernel):
    model = tiny_model(family, sliding_window=520).requires_grad_(False)
    runner = pte(tmp_path, model, context=1300, chunk=128)
    for steps in ([1300], [505, *[1] * 20, 490, *[1] * 30]):
        assert largest_kl(runner, model, random_tokens(1300), steps) < 1e-9


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    family=st.sampled_from(["gemma3", "gemma2", "mistral", "gemma4"]),
    window=st.integers(1, 70),
    chunk=st.integers(1, 70),
    context=st.integers(2, 90),
    steps=st.lists(st.integers(1, 90), min_size=1, max_size=6),
    fused_from=st.integers(0, 120),
    ring_cache=st.booleans(),
)
def test_cache_and_mask_for_any_window_chunk_and_length(
    tmp_path_factory, family, window, chunk, context, steps, fused_from, ring_cache
):
    model = tiny_model(family, sliding_window=window).requires_grad_(False)
    with patch.object(attention, "SCRATCH_FLOATS", fused_from * 4 * chunk):
        runner = pte(tmp_path_factory.mktemp("pte"), model, context, chunk, ring_cache)
    for seed in (0, 1):
        assert largest_kl(runner, model, random_tokens(context, seed), steps) < 1e-9
    if not ring_cache:
        assert largest_kl_with_returns(runner, model, steps) < 1e-9


@pytest.mark.parametrize("family", ["gemma3", "gemma2", "gemma4", "llama"])
def test_exact_after_a_return_to_any_earlier_position(tmp_path, family, kernel):
    model = tiny_model(family).requires_grad_(False)
    assert largest_kl_with_returns(pte(tmp_path, model), model, [1, 40, 1, 1, 17, 5]) < 1e-9


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    family=st.sampled_from(STATEFUL),
    chunk=st.integers(1, 70),
    context=st.integers(2, 90),
    steps=st.lists(st.integers(1, 90), min_size=1, max_size=6),
)
def test_state_for_any_chunk_length_and_return(tmp_path_factory, family, chunk, context, steps):
    model = tiny_model(family).requires_grad_(False)
    runner = pte(tmp_path_factory.mktemp("pte"), model, context, chunk)
    for seed in (0, 1):
        assert largest_kl(runner, model, random_tokens(context, seed), steps) < 1e-9
    assert largest_kl_with_returns(runner, model, steps) < 1e-9


@pytest.mark.parametrize("family", STATEFUL)
def test_a_state_returns_to_the_start_of_recent_steps_bit_for_bit(tmp_path, family):
    """Fed again in one step, the single tokens before it would round otherwise."""
    runner, tokens = pte(tmp_path, tiny_model(family).requires_grad_(False)), random_tokens(90)
    for token in tokens[:20]:
        runner.feed([token])
    logits = {start: runner.feed(tokens[start : start + 9]) for start in (20, 29, 38)}
    for start in (38, 38, 29, 20):
        for token in tokens[60:70]:
            runner.feed([token])
        runner.go_back(start)
        assert torch.equal(runner.feed(tokens[start : start + 9]), logits[start])


def test_a_state_refuses_a_position_that_was_never_reached(tmp_path):
    model, tokens = tiny_model("lfm2").requires_grad_(False), random_tokens(30)
    runner = pte(tmp_path, model)
    runner.feed(tokens)
    runner.go_back(5)
    runner.feed(tokens[5:9])
    runner.go_back(10)
    with pytest.raises(RunnerError):
        runner.feed(tokens[10:])
    runner.go_back(9)
    expected = model(torch.tensor([tokens])).logits[0, -1:]
    torch.testing.assert_close(runner.feed(tokens[9:]), expected, atol=1e-4, rtol=0)


def test_the_delta_rule_with_one_key_over_and_over(tmp_path):
    """Where every token overwrites the last, the triangular system is at its worst."""
    model = tiny_model("qwen3_5").requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("in_proj_b.weight"):
            weight *= 8
    assert largest_kl(pte(tmp_path, model, chunk=128), model, [7] * 128, [64]) < 1e-8


def test_heads_too_large_for_the_rotary_product(tmp_path, monkeypatch):
    monkeypatch.setattr(rotary, "SMALL_HEAD", 0)
    for family in ("llama", "phi3"):
        model = tiny_model(family).requires_grad_(False)
        assert largest_kl(pte(tmp_path, model), model, random_tokens(40), [9, 1]) < 1e-9


@pytest.mark.parametrize("family", ["gemma2", "gemma4"])
def test_a_cache_of_bytes_stays_close(tmp_path, family, kernel):
    model = tiny_model(family).requires_grad_(False)
    runner = pte(tmp_path, model, cache_bits=8)
    assert 1e-7 < largest_kl(runner, model, random_tokens(128), [3, 50, 1, 1, 7]) < 5e-3
    assert largest_kl_with_returns(runner, model, [1, 40, 1, 1, 17, 5]) < 5e-3


def test_a_ring_cache_refuses_a_return_that_it_cannot_serve(tmp_path):
    model = tiny_model().requires_grad_(False)
    assert_ring_refuses(pte(tmp_path, model, ring_cache=True), model)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("bad", [random_tokens(100, seed=1), [*random_tokens(30, seed=1), 10**6]])
def test_a_step_that_fails_half_way_spoils_nothing(tmp_path, family, bad):
    model, tokens = tiny_model(family).requires_grad_(False), random_tokens(41)
    runner = pte(tmp_path, model)
    runner.feed(tokens[:40])
    with pytest.raises(RunnerError):
        runner.feed(bad)
    expected = model(torch.tensor([tokens])).logits[0, -1:]
    torch.testing.assert_close(runner.feed(tokens[40:]), expected, atol=1e-4, rtol=0)


def test_two_programs_with_the_same_integers_keep_their_own_scales(tmp_path):
    """The weights cache shares packed layers by name, across all that an app has loaded."""
    logits, runners = [], []
    for factor in (1, 2):
        model, folder = tiny_model("llama").requires_grad_(False), tmp_path / str(factor)
        model.lm_head.weight *= factor
        folder.mkdir()
        recipe = Recipe.model_validate({"base": "xnnpack-8da8w", "methods": []})
        graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, folder)
        quantize_model(GraphNetwork(graph, weights, scheme(recipe)), recipe, None)
        runners.append(pte(folder, model))
        logits.append(runners[-1].feed([5, 6]))
    torch.testing.assert_close(logits[1], 2 * logits[0])


@pytest.mark.parametrize("head_bits", [4, 8])
def test_matrices_in_a_rotated_basis(tmp_path, head_bits):
    model = tiny_model("qwen2").requires_grad_(False)
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, tmp_path)
    for layer in graph.linears:
        weight, bits = model.get_parameter(layer.weight), head_bits if layer is graph.head else 8
        weights.put_gain(layer.name, gain := torch.linspace(0.7, 1.4, weight.shape[1]))
        weights.put_matrix(layer.name, matrix := round_to(rotate(weight / gain), Layout(bits=bits)))
        if bits == 4:
            left = rotate(weight / gain) - matrix.dequantize()
            weights.put_matrix(REMAINDER, round_to(left, Layout(bits=4)))
    assert largest_kl(pte(tmp_path, model), model, random_tokens(40), [9, 1]) < 0.01


@pytest.mark.parametrize("key_heads", [1, 2, 4, 8])
def test_single_tokens_with_any_number_of_key_heads(tmp_path, key_heads):
    model = tiny_model(num_attention_heads=8, num_key_value_heads=key_heads).requires_grad_(False)
    runner = pte(tmp_path, model)
    for seed in (0, 1):
        assert largest_kl(runner, model, random_tokens(128, seed), [1, 1, 1, 9]) < 1e-9


def test_a_window_off_by_one_would_show(tmp_path):
    runner = pte(tmp_path, tiny_model(sliding_window=17).requires_grad_(False))
    assert largest_kl(runner, tiny_model(sliding_window=16), random_tokens(128), [1]) > 1e-4


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_is_kept(tmp_path, rope):
    model = tiny_model("llama", rope_parameters=rope | {"rope_theta": 5e4}).requires_grad_(False)
    assert largest_kl(pte(tmp_path, model), model, random_tokens(128), [9]) < 1e-9


def test_declares_what_the_runners_ask_for(tmp_path):
    runner = pte(tmp_path, tiny_model().requires_grad_(False), context=200)
    facts = {name: runner.fact(name) for name in runner.program.method_names - {"forward"}}
    assert facts == {
        "get_max_seq_len": [200],
        "get_max_context_len": [200],
        "get_vocab_size": [384],
        "get_bos_id": [2],
        "get_eos_id": [1],
        "get_eos_ids": [1, 4],
        "use_kv_cache": [True],
        "use_sdpa_with_kv_cache": [True],
        "enable_dynamic_shape": [True],
    }
    tokens = torch.tensor([[2, 9, 8]])
    (logits,) = runner.forward.execute((tokens, torch.arange(3)))
    torch.testing.assert_close(logits, tiny_model()(tokens).logits[:, -1:], atol=1e-4, rtol=0)


def read_back(folder, model, context=128, ring_cache=False):
    from executorch.exir._serialize._program import deserialize_pte_binary

    pte(folder, model.requires_grad_(False), context, ring_cache=ring_cache)
    return deserialize_pte_binary((folder / "model.pte").read_bytes()).program.execution_plan[0]


def test_attention_and_cache_are_the_fused_operators(tmp_path):
    forward = read_back(tmp_path, tiny_model())
    assert {"llama::custom_sdpa", "llama::update_cache"} <= {op.name for op in forward.operators}


def test_layers_share_their_attention_delegates(tmp_path):
    models = [tiny_model("llama", num_hidden_layers=layers) for layers in (2, 5)]
    few, many = (len(read_back(tmp_path, model).delegates) for model in models)
    assert many - few == 3


def test_a_ring_cache_needs_no_more_memory_for_a_longer_context(tmp_path):
    plans = [read_back(tmp_path, tiny_model("mistral"), context, True) for context in (600, 8000)]
    arenas = [plan.non_const_buffer_sizes[1] for plan in plans]
    inputs = 2 * 8 * (8000 - 600)
    assert arenas[1] - arenas[0] <= inputs + 256


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *product(["gemma3", "llama", "qwen2"], [{"base": "xnnpack-8da8w"}, {"head_bits": 4}]),
        ("gemma3", {"head_bits": 8}),
        ("llama", {"group_size": "row"}),
        ("qwen2", {"methods": ["search", "awq", "gptq"]}),
        *product(["gemma3n", "gemma4", "gpt2", *STATEFUL], [{"methods": []}]),
    ],
)
def test_the_file_computes_what_the_quantiser_simulated(tmp_path, family, changes):
    tables = {"vocab_size_per_layer_input": 8192} if family == "gemma4" else {}
    model = tiny_model(family, vocab_size=8192, **tables).requires_grad_(False)
    recipe = Recipe.model_validate({"base": "xnnpack-8da4w"} | changes)
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, tmp_path)
    rows = torch.tensor(random_tokens(1024)).view(8, 128) if recipe.calibrated else None
    report = quantize_model(GraphNetwork(graph, weights, scheme(recipe)), recipe, rows)
    write_pte(tmp_path / "model.pte", graph, weights, 128, 128, 2, [1])

    tokens, runner = random_tokens(24, seed=1), PteRunner(tmp_path / "model.pte", 128)
    actual = torch.cat([runner.feed([token]) for token in tokens])
    simulated = Simulation(graph, weights, scheme(recipe)).run(torch.tensor([tokens]))[0]
    # The two round activations alike, but a tie may fall either way.
    assert (actual - simulated).abs().mean() < 0.03 * simulated.std()
    if recipe.head_bits == 4:
        # Rescoring shows where it is meant to: in the highest logits.
        hidden = Simulation(graph, weights, scheme(recipe)).run(
            torch.tensor([tokens]), stop=graph.nodes.index(graph.head)
        )[0]
        exact, top = model.lm_head(hidden), actual.topk(32).indices
        if cap := getattr(model.config, "final_logit_softcapping", None):
            exact = cap * torch.tanh(exact / cap)
        miss = (actual - exact).abs()
        assert miss.gather(1, top).median() < 0.5 * miss.median()
    # A tied table that was stored twice would overrun the quantiser's count.
    assert (tmp_path / "model.pte").stat().st_size <= sum(report.sizes_mb.values()) * 1e6
