import json
import math
from types import SimpleNamespace

import pytest
import torch

import edgeproof
from edgeproof.config.recipe import Recipe
from edgeproof.formats import FORMATS
from edgeproof.graph.trace import trace
from edgeproof.stages.footprint import calibration_tokens, device_mb, file_mb, peak_memory
from edgeproof.stages.shape import Shape
from tests.jobs import lowered, planned
from tests.models import save, tiny_model
from tests.quantize.networks import quantized
from tests.vocabularies import checkpoint_of

pytestmark = pytest.mark.in_process


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Large enough that its weights outweigh its graph."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 8192}
    return save(
        tiny_model("llama", **sizes, initializer_range=0.02), tmp_path_factory.mktemp("wide")
    )


@pytest.mark.parametrize("base", ["xnnpack-fp32", "xnnpack-8da8w", "onnx-q8", "awq"])
def test_a_files_size_is_predicted(wide, base):
    recipe = {"base": base, "methods": []}
    if base == "awq":
        recipe["calibration_tokens"] = 512
    plan = planned(wide, recipe)
    actual = FORMATS[plan.job.recipe.format].model_bytes(lowered(wide, recipe)) / 1e6
    assert file_mb(plan.checkpoint, plan.job.recipe, "direct") == pytest.approx(actual, rel=0.04)


@pytest.mark.parametrize("base", ["gguf-q8", "gguf-q4"])
def test_an_fp16_head_is_counted(wide, base):
    plans = (planned(wide, {"base": base, "head_bits": bits}) for bits in (8, 16))
    rounded, half = (file_mb(plan.checkpoint, plan.job.recipe, "direct") for plan in plans)
    bits = 8.5 if base == "gguf-q8" else 6.5625
    assert half - rounded == pytest.approx(8192 * 256 * (16 - bits) / 8e6)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_fallback_routes_size_is_the_quantisers(kind, tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 64, "vocab_size": 8192, "num_hidden_layers": 1}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    model = tiny_model(kind, **sizes, **experts if kind == "qwen3_moe" else {})
    checkpoint = checkpoint_of(save(model, tmp_path))
    keys = {"base": "xnnpack-8da4w", "route": "second", "bits_per_weight": 4.5}
    counted = sum(quantized(model, keys, None, tmp_path / "integers").sizes_mb.values())
    recipe = Recipe.model_validate(keys)
    assert file_mb(checkpoint, recipe, "second") == pytest.approx(counted, rel=0.01)


def weights_in(shape, route="direct"):
    inventory = shape.inventory(route)
    return sum(matrix.size for matrix in (*inventory.blocks, *inventory.tables))


def test_the_fallback_route_has_its_own_size_and_memory(wide, tmp_path):
    plan = planned(wide, "xnnpack-8da4w")
    direct, fallback = (
        peak_memory(plan.checkpoint, plan.job.recipe.but(bits=8, methods=()), 128, route)
        for route in ("direct", "second")
    )
    assert fallback > direct

    # Its config describes attention and a feed-forward layer, and it has neither.
    model = tiny_model("mamba2", num_heads=8, n_groups=1, state_size=8, intermediate_size=32)
    shape = Shape(checkpoint_of(save(model, tmp_path)))
    assert weights_in(shape, "second") == pytest.approx(model.num_parameters(), rel=0.03)
    assert weights_in(shape, "direct") < 0.9 * model.num_parameters()


@pytest.mark.parametrize("family", ["gemma4", "gemma3n", "lfm2", "qwen3_5"])
def test_weights_and_cache_are_counted_from_the_config(tiny, family):
    model, shape = tiny_model(family), Shape(planned(tiny(family)).checkpoint)
    counted = weights_in(shape)
    # Gemma 3n's further streams are this large a part only of a tiny model.
    assert counted == pytest.approx(
        model.num_parameters(), rel=0.16 if family == "gemma3n" else 0.06
    )
    graph = trace("tiny", model, 128)
    owners = {graph.cache_owner(node) for node in graph.attentions}
    assert shape.cache_bytes_per_token == sum(
        8 * math.prod(graph.input_shape(n, 1)) for n in owners
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weights_are_counted_when_the_config_names_no_type(family, dtype, tmp_path):
    sizes = {"max_position_embeddings": 64, "intermediate_size": 256, "num_key_value_heads": 4}
    model = tiny_model(family, **sizes).to(dtype)
    config = json.loads((save(model, tmp_path) / "config.json").read_text())
    del config["dtype"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = Shape(checkpoint_of(tmp_path))
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=0.03)
    assert weights_in(shape) == pytest.approx(model.num_parameters(), rel=0.06)


@pytest.mark.parametrize(
    ("inner", "layers", "tokens"), [(128, 2, 8192), (1536, 30, 12_288), (1536, 90, 8192)]
)
def test_a_model_takes_the_tokens_that_its_width_needs_and_its_size_allows(
    tiny, monkeypatch, inner, layers, tokens
):
    plan = planned(tiny(), "xnnpack-8da4w")
    assert plan.job.recipe.calibration_tokens == 8192
    shape = SimpleNamespace(inner=inner, block_weights=layers * 3.5e6)
    monkeypatch.setattr("edgeproof.stages.footprint.Shape", lambda checkpoint: shape)
    unset, given = (plan.job.recipe.but(calibration_tokens=each) for each in (None, 512))
    assert calibration_tokens(plan.checkpoint, unset) == tokens
    assert calibration_tokens(plan.checkpoint, given) == 512


@pytest.mark.parametrize("key_heads", [32, 1])
def test_the_memory_for_smollm2_1_7b_is_not_under_what_it_took(tiny, tmp_path, key_heads):
    """Its cache made calibration the largest stage. With a small one, that is quantising."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": key_heads, "vocab_size": 49152}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"dtype": "bfloat16"}))
    weights = {"model.safetensors": 3_422_777_952}
    checkpoint = planned(tiny()).checkpoint.but(folder=tmp_path, weights=weights)
    predicted = peak_memory(checkpoint, Recipe.model_validate("gguf-q4"), 2048, "direct")
    taken = 7.842e9 if key_heads == 32 else 7.734e9
    assert taken < predicted < 1.15 * taken


def test_ram_grows_by_the_cache_unless_that_is_a_ring(tiny):
    def growth(ring_cache):
        plan = planned(tiny("mistral"), {"base": "xnnpack-fp32", "ring_cache": ring_cache})
        short, long = (
            device_mb(plan.checkpoint, plan.job.recipe, n, "direct") for n in (1000, 2000)
        )
        return long - short

    layers, keys_and_values, floats = 2, 2, 2 * 16
    assert growth(False) == pytest.approx(1000 * layers * keys_and_values * floats * 4 / 1e6)
    assert growth(True) == 0


def test_plan_refuses_a_size_that_cannot_be_met(wide, tmp_path):
    recipes = [
        {"base": "xnnpack-8da4w", "name": f"mb{size}", "max_size": size} for size in (4, 5.4)
    ]
    (tmp_path / "p.yaml").write_text(json.dumps({"models": str(wide), "recipes": recipes}))
    refused, met = edgeproof.plan(tmp_path / "p.yaml")
    assert refused.reason.startswith("max_size: 4 MB cannot be met")
    assert (met.reason, met.size_mb) == (None, 5.4)
