from types import SimpleNamespace

import pytest
import torch

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch.checking.constants import check_constants
from edgeproof.formats.executorch.fallback.fused import FusedStep
from edgeproof.formats.executorch.format import scheme
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.fallback import FallbackExport, fallback_route
from edgeproof.formats.fallback.layers import make_plain
from edgeproof.formats.fallback.quantizer import quantize_layers
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.quantize.store import Weights
from edgeproof.stages.execute import run_stage, with_route
from tests.jobs import build, largest_kl, largest_kl_with_returns, planned, random_tokens
from tests.models import HYBRID, save, save_tokenizer, tiny_model

ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
SETTINGS = {
    "qwen3_moe": ONE_LAYER | EXPERTS | {"moe_intermediate_size": 32},
    "granitemoe": ONE_LAYER | EXPERTS | {"tie_word_embeddings": True},
    "gpt_oss": HYBRID | EXPERTS,
    "mistral": ONE_LAYER,
    "gemma2": {},
    "mamba2": ONE_LAYER | {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8},
    "rwkv": {},
}


def small(kind):
    return tiny_model(kind, **SETTINGS[kind]).requires_grad_(False)


def source(model, folder, recipe="xnnpack-fp32"):
    save_tokenizer(folder)
    recipe, weights = Recipe.model_validate(recipe), Weights(model.get_parameter, folder)
    return FallbackExport("tiny", model, weights, Tokenizer(folder), recipe, 128)


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("qwen3_moe", ["causal"]),
        ("mistral", ["masked"]),
        ("gemma2", ["stock", "stock"]),  # Soft caps.
        ("gpt_oss", ["stock", "stock"]),  # Sinks, and experts that are transposed and biased.
        ("bamba", ["causal"]),  # A state, and positions that it must be told.
    ],
)
def test_steps_give_transformers_logits_with_attention_fused_where_it_is_plain(kind, attention):
    make_plain(model := small(kind))
    step, tokens = FusedStep(model, 128), torch.tensor([random_tokens(40)])
    step.confirm()
    state = step.inputs(1)[2:]
    for at in range(40):
        output = step(tokens[:, at : at + 1], torch.tensor([at]), *state)
        logits, *state = output if state else (output,)
    assert list(step.kinds.values()) == attention
    torch.testing.assert_close(logits, small(kind)(tokens).logits[:, -1:], atol=2e-4, rtol=0)


def test_a_recurrent_pte_is_exact_for_any_split_and_any_return(tmp_path):
    fallback_route("executorch").write(source(small("mamba2"), tmp_path), tmp_path)
    runner, model = PteRunner(tmp_path / "model.pte", 0), small("mamba2")
    assert (runner.step, runner.context) == (128, 128)
    for steps in ([128], [1, 40, 3]):
        assert largest_kl(runner, model, random_tokens(128), steps) < 1e-8
    assert largest_kl_with_returns(runner, model, [1, 23, 1, 3]) < 1e-8
    runner.reset()
    runner.feed(random_tokens(100))
    for position, count in ((101, 1), (100, 29)):  # Past what it was fed, and past its context.
        runner.go_back(position)
        with pytest.raises(RunnerError):
            runner.feed(random_tokens(count))


def test_quantised_experts_run_in_chunks_under_phone_settings(tmp_path):
    route, rows = fallback_route("executorch"), torch.tensor(random_tokens(1024)).view(8, 128)
    recipe = {"base": "xnnpack-8da4w", "bits_per_weight": 6, "prefill_chunk": 16}
    layers = route.quantize(source(small("granitemoe"), tmp_path, recipe), rows).layers
    assert {layer.bits for layer in layers} == {4, 8}
    assert sum("experts" in layer.name for layer in layers) == 2
    route.write(source(small("granitemoe"), tmp_path, recipe), tmp_path)
    runner, model = PteRunner(tmp_path / "model.pte", 0), small("granitemoe")
    assert 1e-5 < largest_kl(runner, model, random_tokens(128), [1, 40, 3]) < 0.05
    other = PteRunner(tmp_path / "model.pte", 0)

    def straight(tokens):
        """The standard for returns is the file itself, since rounding may choose other experts."""
        other.reset()
        return SimpleNamespace(logits=other.feed(tokens[0].tolist())[None])

    assert largest_kl_with_returns(runner, straight, [1, 23, 1, 3]) < 1e-4
    assert check_constants(tmp_path / "model.pte").status == "passed"


def test_a_mixture_of_experts_takes_the_second_route_and_passes_its_gates(tmp_path):
    outcome = build(save(small("qwen3_moe"), tmp_path / "moe"), "pt2")
    manifest = outcome.manifest
    assert (manifest.status, manifest.reason, manifest.route) == ("passed", None, "second")
    assert "fallback route" in (outcome.folder / "README.md").read_text()


def test_calibration_beats_rounding_and_limits_hold(tmp_path):
    rows = torch.tensor(random_tokens(16 * 128)).view(16, 128)

    def quantized(**keys):
        make_plain(model := small("granitemoe"))
        recipe = Recipe.model_validate({"base": "xnnpack-8da4w"} | keys)
        return quantize_layers(model, Weights(None, tmp_path), scheme(recipe), recipe, rows)

    rounded, fitted = quantized(bits_per_weight=4.5, methods=[]), quantized(bits_per_weight=4.5)
    mixed = quantized(bits_per_weight=6.5)
    assert fitted.bits_per_weight == 4.5 < mixed.bits_per_weight <= 6.5
    assert mixed.held_out_kl < fitted.held_out_kl < rounded.held_out_kl
    for key, limit in (("max_kl", "1e-06"), ("max_size", "1e-06 MB")):
        with pytest.raises(InputError, match=f"{key}: {limit} cannot be met"):
            quantized(**{key: 1e-6})


class Sorting(torch.nn.Module):
    def forward(self, x):
        return x.sort().values


class Choosing(torch.nn.Module):
    def forward(self, x):
        return x if x.abs().sum() > 0 else -x


@pytest.mark.parametrize(
    ("layer", "cause"), [(Sorting, "needs `sort`"), (Choosing, "chooses what to compute")]
)
def test_what_the_exporter_cannot_take_is_refused_with_its_layer(tmp_path, layer, cause):
    model = small("mistral")
    model.model.layers[0].mlp.act_fn = layer()
    with pytest.raises(Unexportable, match=rf"^model.layers.0.mlp.act_fn \(\w+ing\) {cause}"):
        fallback_route("executorch").accept(source(model, tmp_path))


@pytest.mark.parametrize(
    ("kind", "recipe", "message"),
    [
        ("rwkv", "pt2", r"route: rwkv.blocks.0.* gives other values in steps"),
        ("mamba2", "pt2", "layer 0 has a state.*Use an ExecuTorch recipe"),
        ("qwen3_moe", "onnx-q4", r"mlp.gate \(Qwen3MoeTopKRouter\).* onnx has no fallback route"),
        ("qwen3_moe", {"base": "pt2", "route": "direct"}, "Router.*Remove `route: direct`"),
        ("qwen3_moe", {"base": "pt2", "ring_cache": True}, "keeps no ring"),
    ],
)
def test_a_refusal_names_the_layer_before_heavy_work(tmp_path, workspace, kind, recipe, message):
    plan = planned(save(small(kind), tmp_path / kind), recipe)
    run_stage("export", plan, workspace)
    with pytest.raises(InputError, match=message):
        run_stage(plan.stages[1], plan, workspace)


def test_a_plan_tells_the_route_from_the_config_alone(tmp_path, workspace):
    def route(kind, recipe="xnnpack-fp32"):
        plan = planned(save(small(kind), tmp_path / kind), recipe)
        (tmp_path / kind / "model.safetensors").rename(tmp_path / "away")
        return with_route(plan, workspace).route

    assert [route("mistral"), route("granitemoe")] == ["direct", "second"]
    assert route("mistral", {"base": "pt2", "route": "second"}) == "second"
    with pytest.raises(InputError, match="route: awq has no fallback route"):
        route("mistral", {"base": "awq", "route": "second"})
