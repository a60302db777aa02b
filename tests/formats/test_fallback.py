from types import SimpleNamespace

import pytest
import torch

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import kl_between
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.executorch import format as executorch
from edgeproof.formats.executorch.checking.constants import check_constants
from edgeproof.formats.executorch.fallback.fused import FusedModel
from edgeproof.formats.executorch.running.runner import PteRunner
from edgeproof.formats.fallback.cached_model import CachedModel
from edgeproof.formats.fallback.layers import make_plain
from edgeproof.formats.fallback.refusal import Unexportable
from edgeproof.formats.interface import Export
from edgeproof.formats.pt2 import format as pt2
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.network import Kernels
from edgeproof.quantize.simulate import QuantizedKernels
from edgeproof.quantize.store import Weights
from edgeproof.stages.execute import needs_of, run_stage, with_route
from edgeproof.stages.records import StageInput
from edgeproof.stages.steps.convert import lower
from edgeproof.workspace import Usage
from tests.jobs import build, largest_kl, largest_kl_with_returns, planned, random_tokens
from tests.models import HYBRID, save, save_tokenizer, tiny_model
from tests.quantize.networks import network_of

pytestmark = pytest.mark.in_process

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
    return Export(None, weights, model, Tokenizer(folder), recipe, 128)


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
    step, tokens = FusedModel(model, 128), torch.tensor([random_tokens(40)])
    step.confirm()
    state = step.example_inputs(1)[2:]
    for at in range(40):
        output = step(tokens[:, at : at + 1], torch.tensor([at]), *state)
        logits, *state = output if state else (output,)
    assert list(step.kinds.values()) == attention
    torch.testing.assert_close(logits, small(kind)(tokens).logits[:, -1:], atol=2e-4, rtol=0)


def test_attention_stays_fused_in_the_export_of_a_model_that_shares_a_module():
    make_plain(model := small("mistral"))
    model.model.norm = model.model.layers[0].input_layernorm
    assert "custom_sdpa" in str(FusedModel(model, 128).export(1).graph)


def test_a_recurrent_pte_is_exact_for_any_split_and_any_return(tmp_path):
    (warning,) = executorch.write(source(small("mamba2"), tmp_path), tmp_path)
    assert "one token at a time" in warning
    assert "the recurrent state of layer 0" in warning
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


def test_quantised_experts_run_in_chunks_as_the_quantiser_simulated(tmp_path):
    rows = torch.tensor(random_tokens(1024)).view(8, 128)
    recipe = {"base": "xnnpack-8da4w", "bits_per_weight": 6, "prefill_chunk": 16}
    export = source(small("granitemoe"), tmp_path, recipe)
    network = executorch.network(export)
    record = quantize_model(network, export.recipe, rows)
    assert {layer.bits for layer in record.layers} == {4, 8}
    assert sum("experts" in layer.name for layer in record.layers) == 2
    assert "rotate" in record.layers[-1].method  # The head, which is the embedding too.
    assert executorch.write(source(small("granitemoe"), tmp_path, recipe), tmp_path) == []
    assert b"custom_sdpa" in (tmp_path / "model.pte").read_bytes()
    assert (tmp_path / "model.pte").stat().st_size / 1e6 <= sum(record.sizes_mb.values())

    runner = PteRunner(tmp_path / "model.pte", 0)
    tokens = torch.tensor([random_tokens(64, seed=1)])
    actual = torch.cat([runner.feed(part.tolist()) for part in tokens[0].split(4)])
    simulated = network.logits(tokens, QuantizedKernels(network.weights, network.scheme))[0, 3::4]
    original = small("granitemoe")(tokens).logits[0, 3::4]
    assert kl_between(simulated, actual) < 0.2 * kl_between(original, actual)
    assert largest_kl(runner, small("granitemoe"), random_tokens(128), [1, 40, 3]) < 0.05
    other = PteRunner(tmp_path / "model.pte", 0)

    def straight(tokens):
        """The standard for returns is the file itself, since rounding may choose other experts."""
        other.reset()
        return SimpleNamespace(logits=other.feed(tokens[0].tolist())[None])

    assert largest_kl_with_returns(runner, straight, [1, 23, 1, 3]) < 1e-4
    assert check_constants(tmp_path / "model.pte").status == "passed"


def test_a_mixture_passes_its_gates_and_a_writers_warning_reaches_the_manifest(
    tmp_path, workspace, monkeypatch
):
    model = save(small("qwen3_moe"), tmp_path / "moe")
    plan = planned(model, "pt2")
    inputs = {"export": run_stage("export", plan, workspace).folder}
    write = pt2.write
    monkeypatch.setattr(pt2, "write", lambda *args: [*write(*args), "It is slow."])

    def lower_here(folder):
        with torch.no_grad():
            lower(StageInput(stage="lower", plan=plan, inputs=inputs, tools=tmp_path), folder)
        return Usage()

    workspace.make("lower", plan.stage_keys["lower"], lower_here, needs_of("lower", plan))
    outcome = build(model, "pt2")
    manifest = outcome.manifest
    assert (manifest.status, manifest.reason, manifest.route) == ("passed", None, "second")
    assert "fallback route" in (outcome.folder / "README.md").read_text()
    assert "It is slow." in manifest.warnings
    assert not list(outcome.folder.glob("lowering*"))


def test_a_model_that_cannot_take_chunks_is_told_from_one_that_cannot_be_exported():
    make_plain(model := small("mistral"))
    model.model.layers[0].mlp.act_fn = Counting()
    with pytest.raises(Unexportable, match="chooses what to compute by its input's length"):
        CachedModel(model, 128).export(16)


@pytest.mark.parametrize(
    ("kind", "matrices"),
    [
        ("gpt_oss", {"q_proj", "k_proj", "v_proj", "o_proj", "up", "down"}),
        ("mamba2", {"in_proj", "out_proj"}),
    ],
)
def test_the_quantiser_runs_the_model_as_it_is_and_finds_every_product(kind, matrices, tmp_path):
    rows = torch.tensor(random_tokens(512)).view(16, 32)
    keys = {"base": "xnnpack-8da4w", "route": "second", "bits_per_weight": 4.5}
    recipe = Recipe.model_validate(keys)
    network = network_of(small(kind), recipe, tmp_path)
    logits = network.logits(rows[:2], Kernels(network.weights))
    torch.testing.assert_close(logits, small(kind)(rows[:2]).logits, atol=2e-4, rtol=0)
    layers = quantize_model(network, recipe, rows).layers
    assert {layer.name.split(".")[-1] for layer in layers if layer.bits == 4} == matrices
    assert layers[0].method == "search+rotate+gptq"


def test_a_layer_that_is_used_twice_is_fitted_once_and_a_router_not_at_all(tmp_path):
    model = tiny_model("qwen3_moe", **SETTINGS["qwen3_moe"] | {"num_hidden_layers": 2})
    model.model.layers[1].mlp = model.model.layers[0].mlp
    recipe = Recipe.model_validate({"base": "xnnpack-8da4w", "route": "second"})
    network = network_of(model, recipe, tmp_path)
    reused = [unit.first.name for unit in network.inventory.units if unit.reused]
    assert reused == [f"model.layers.0.mlp.experts.{name}" for name in ("up", "down")]
    record = quantize_model(network, recipe, torch.tensor(random_tokens(256)).view(8, 32))
    assert [layer.name for layer in record.layers if ".mlp." in layer.name] == reused


class Counting(torch.nn.Module):
    def forward(self, x):
        return -x if x.shape[1] > 8 else x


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
        executorch.accept(source(model, tmp_path))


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
