import json
import re

import pytest
import torch

from edgeproof import formats
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.probes import passage
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.graph.trace import trace
from edgeproof.quantize import sequential
from edgeproof.quantize.awq import find_fold
from edgeproof.quantize.calibration import calibration_rows
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import units_of
from tests.jobs import build, random_tokens
from tests.models import BOS, FAMILIES, tiny_model

FOUR = Layout(bits=4, groups=(32,), scale_type="bfloat16")
ROWS = torch.tensor(random_tokens(2048)).view(16, 128)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quantize(folder, model, **keys):
    recipe = Recipe.model_validate({"base": "xnnpack-8da4w", "head_bits": 8} | keys)
    folder.mkdir(exist_ok=True)
    graph, weights = (
        trace("tiny", model, 128),
        Weights(model.requires_grad_(False).get_parameter, folder),
    )
    return quantize_model(graph, weights, formats.get(recipe.format).scheme(recipe), recipe, ROWS)


def test_rounding_agrees_with_torchao():
    from torchao.quantization import quantize_affine

    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    ours = round_to(weight, FOUR)
    theirs = quantize_affine(
        weight, (1, 32), ours.scales.float(), torch.zeros(8, 2), torch.int8, -8, 7
    )
    assert torch.equal(ours.values, theirs)


def test_each_method_lowers_the_output_error():
    torch.manual_seed(0)
    weight, x = (
        torch.randn(96, 128),
        torch.randn(2000, 128) @ torch.randn(128, 128) * torch.rand(128),
    )
    hessian = x.T @ x / len(x)
    matrices = [
        round_to(weight, FOUR),
        round_to(weight, FOUR, torch.ones(128)),
        round_to(weight, FOUR, hessian.diagonal().clone()),
        gptq(weight, Factor.of(hessian), FOUR, search=True),
    ]
    errors = [float((x @ (matrix.dequantize() - weight).T).square().mean()) for matrix in matrices]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.5 * errors[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_folding_scales_without_rounding_leaves_the_logits_unchanged(tmp_path, family):
    model = tiny_model(family)
    before = model(ROWS[:1]).logits
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, tmp_path)
    for unit in units_of(graph)[:-1]:
        fold = find_fold(graph, unit)
        scale = fold.pooled(torch.rand(unit.width) * 3 + 0.3)[fold.channels]
        fold.apply(scale, weights, {})
        for layer in unit.layers:
            weights.put_tensor(layer.weight, weights.tensor(layer.weight) * scale)
    folded = tiny_model(family)
    for name, parameter in folded.named_parameters():
        parameter.copy_(weights.tensor(name))
    assert not torch.equal(
        folded.model.layers[0].input_layernorm.weight, model.model.layers[0].input_layernorm.weight
    )
    torch.testing.assert_close(folded(ROWS[:1]).logits, before, atol=2e-4, rtol=0)


def test_calibration_beats_rounding_and_is_repeatable(tmp_path):
    plain = quantize(tmp_path / "plain", tiny_model("qwen3"), methods=[], bits_per_weight=4.5)
    first, second = (
        quantize(tmp_path / name, tiny_model("qwen3"), bits_per_weight=4.5) for name in "ab"
    )
    assert first.held_out_kl < 0.8 * plain.held_out_kl
    assert first == second
    for path in (tmp_path / "a").iterdir():
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()


def test_a_method_that_does_worse_than_rounding_is_dropped(tmp_path, monkeypatch):
    plain = quantize(tmp_path, tiny_model(), methods=[], bits_per_weight=4.5)
    monkeypatch.setattr(
        sequential, "gptq", lambda weight, _, layout, __: round_to(2 * weight, layout)
    )
    spoiled = quantize(tmp_path, tiny_model(), bits_per_weight=4.5)
    assert {layer.method for layer in spoiled.layers} == {"rounding"}
    assert spoiled.held_out_kl == plain.held_out_kl


def test_the_spare_bits_go_to_the_sensitive_layer(tmp_path):
    model = tiny_model("qwen2", initializer_range=0.05)
    mlp = model.model.layers[1].mlp
    # Large weights on inputs that are always zero change nothing but the rounding's step.
    mlp.up_proj.weight[::32], mlp.down_proj.weight[:, ::32] = 0, 3
    report = quantize(tmp_path, model)
    assert "model.layers.1.mlp.down_proj" in {
        layer.name for layer in report.layers if layer.bits == 8
    }
    assert 4.5 < report.bits_per_weight <= 5.25


def test_more_is_spent_only_where_the_gate_needs_it(tmp_path):
    sharp = quantize(tmp_path, tiny_model("llama", initializer_range=0.3))
    assert sharp.bits_per_weight > 5.25
    assert sharp.held_out_kl < 0.2


def test_a_tighter_kl_takes_more_bits(tmp_path):
    loose, tight = (quantize(tmp_path, tiny_model(), max_kl=limit) for limit in (0.1, 0.004))
    assert loose.bits_per_weight == 4.5 < tight.bits_per_weight < 8.4
    assert tight.held_out_kl <= 0.004


def test_a_size_that_cannot_be_met_names_one_that_can(tiny):
    recipe = {"base": "xnnpack-8da4w", "calibration_tokens": 1024}
    with pytest.raises(InputError, match=r"max_size: 0\.01 MB cannot be met") as refusal:
        build(tiny(), recipe | {"max_size": 0.01})
    smallest = float(re.search(r"takes ([\d.]+) MB", str(refusal.value))[1])
    manifest = build(tiny(), recipe | {"max_size": smallest + 0.02}).manifest
    assert manifest.status == "passed", manifest.reason
    assert manifest.metrics["size_mb"] <= smallest + 0.02
    assert {layer.bits for layer in manifest.quantization.layers} == {4, 8}


def test_a_kl_that_cannot_be_met_names_one_that_can(tmp_path):
    with pytest.raises(InputError, match=r"max_kl: 1e-07 cannot be met.*Allow about") as refusal:
        quantize(tmp_path, tiny_model(), max_kl=1e-7)
    offered = float(re.search(r"about (\S+),", str(refusal.value))[1])
    assert quantize(tmp_path, tiny_model(), max_kl=offered).held_out_kl <= offered


def test_a_group_that_does_not_divide_a_width_is_refused(tmp_path):
    with pytest.raises(
        InputError, match=r"group_size: 128 does not divide this model's width, 64\. Use 32 or 64"
    ):
        quantize(tmp_path, tiny_model(), group_size=128)
    with pytest.raises(InputError, match=r"width, 80\. Use an 8-bit"):
        quantize(tmp_path, tiny_model(intermediate_size=80))


def test_a_long_row_is_split_and_every_window_starts_with_bos(tiny, tmp_path):
    tokenizer, text = Tokenizer(tiny()), passage("filler")[:3000]
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"text": text}))
    rows = calibration_rows(None, tokenizer, path, 10**6, seed=0)
    assert rows.numel() >= len(tokenizer.encode(text))
    assert rows[:, 0].eq(BOS).all()


def test_users_text_calibrates_and_is_reported_apart(tiny, tmp_path):
    chat = {
        "messages": [
            {"role": "user", "content": "Hello " * 400},
            {"role": "assistant", "content": "Hi"},
        ]
    }
    (tmp_path / "chat.jsonl").write_text(json.dumps(chat))
    (tmp_path / "held.txt").write_text("Text that only this user has. " * 20)
    recipe = {"base": "xnnpack-8da4w", "calibration": tmp_path / "chat.jsonl"}
    manifest = build(tiny(), recipe, evaluation=tmp_path / "held.txt").manifest
    assert manifest.quantization.calibration.endswith("tokens of chat.jsonl")
    assert 0 < manifest.metrics["kl_evaluation"] != manifest.metrics["kl"]
    assert str(tmp_path) not in manifest.model_dump_json()
