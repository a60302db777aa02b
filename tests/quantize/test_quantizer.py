import json
import re
from functools import partial

import pytest
import torch

from edgeproof import formats
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.probes import passage
from edgeproof.config.recipe import Recipe
from edgeproof.config.rows import RowFile
from edgeproof.errors import InputError
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.trace import trace
from edgeproof.quantize import sequential, tuning
from edgeproof.quantize.allocation import Allocation, Ceiling
from edgeproof.quantize.awq import find_fold
from edgeproof.quantize.backward import scaled
from edgeproof.quantize.calibration import calibration_rows, split
from edgeproof.quantize.gptq import Factor, gptq
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.outputs import Coupling
from edgeproof.quantize.rounding import round_to, two_levels
from edgeproof.quantize.simulate import simulate
from edgeproof.quantize.store import Weights
from edgeproof.quantize.units import units_of
from tests.jobs import build, random_tokens
from tests.models import BOS, FAMILIES, tiny_model

FOUR = Layout(bits=4, groups=(32,), scale_type="bfloat16")
ROWS = torch.tensor(random_tokens(2048)).view(16, 128)
FEW = ROWS[:8, :32]
METHODS = ["search", "awq", "gptq"]
GROUPED = {"base": "xnnpack-8da4w", "head_bits": 8, "group_size": 32, "methods": METHODS}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quantize(folder, model, rows=ROWS, **keys):
    recipe = Recipe.model_validate(GROUPED | keys if "base" not in keys else keys)
    folder.mkdir(exist_ok=True)
    graph, weights = (
        trace("tiny", model, 128),
        Weights(model.requires_grad_(False).get_parameter, folder),
    )
    return quantize_model(graph, weights, formats.get(recipe.format).scheme(recipe), recipe, rows)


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
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, tmp_path)
    folds = [(unit, find_fold(graph, unit)) for unit in units_of(graph)[:-1]]
    for unit, fold in folds:
        if fold:
            scale = fold.pooled(torch.rand(unit.width) * 3 + 0.3)[fold.channels]
            fold.apply(scale, weights, {})
            for layer in unit.layers:
                weights.put_tensor(layer.weight, weights.tensor(layer.weight) * scale)
    assert sum(bool(fold) for _, fold in folds) >= len(folds) // 4 > 0
    before, after = (
        Evaluator(graph, read).run(FEW[:1]) for read in (weights.source, weights.tensor)
    )
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "base"),
    [
        ("gemma4", "xnnpack-8da4w"),
        ("gemma3n", "awq"),
        ("lfm2", "xnnpack-8da8w"),
        ("qwen3_5", "gguf-q4"),
        ("gpt2", "onnx-q4"),
    ],
)
def test_each_kind_of_layer_is_fitted_and_tuned_in_some_scheme(tmp_path, family, base):
    model, keys = tiny_model(family), {"base": base, "bits_per_weight": 8.5}
    methods = [*Recipe.model_validate(base).methods, "tune"]
    report = quantize(tmp_path, model, FEW, **keys, methods=methods)
    assert report.held_out_kl < 0.03
    assert report.tuning.kl_after < 1.5 * report.tuning.kl_before
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, tmp_path)
    floats = {x.name.split(".")[-1] for x in graph.linears[:-1] if not weights.matrix(x.name)}
    routers = {"modality_router", "modality_router#2", "prediction_coefs", "correction_coefs"}
    assert floats == {"gemma3n": routers, "qwen3_5": {"in_proj_a", "in_proj_b"}}.get(family, set())
    if family == "gemma4":
        assert weights.matrix(graph.tables[1].name).bits == 4


def test_two_levels_of_scales_are_read_back_from_their_product():
    six = Layout(bits=6, groups=(16,), block=256, scale_type="float16", signed=True)
    weight = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, :16], weight[2, :16] = 0, 0, -weight[2, 16:32]
    matrix = round_to(weight, six, torch.ones(512))
    outer, inner = two_levels(matrix.scales, six)
    assert torch.equal((outer.float()[..., None] * inner).flatten(1), matrix.scales)
    assert (matrix.dequantize() - weight).std() < 0.022


def test_a_rotation_spreads_outliers_that_spoil_a_rows_scale(tmp_path):
    model = tiny_model("qwen2", num_hidden_layers=1, initializer_range=0.05)
    for weight in model.model.layers[0].mlp.parameters():
        weight.view(-1)[::67] *= 12
    keys = {"group_size": "row", "head_bits": 4, "bits_per_weight": 4.5}
    plain, rotated = (
        quantize(tmp_path, model, FEW, **keys, methods=["search", *more])
        for more in ([], ["rotate"])
    )
    assert rotated.held_out_kl < 0.8 * plain.held_out_kl


def test_a_head_survives_outliers_in_its_input_at_8_bits(tmp_path):
    """As in the trained GPT-2, whose last norm has a few columns hundreds of times the rest."""
    model = tiny_model("gpt2", tie_word_embeddings=False)
    model.transformer.ln_f.bias[3] = 200
    model.lm_head.weight[:, 3] *= 0.01
    plain, default = (
        quantize(tmp_path, model, FEW, base="xnnpack-8da8w", methods=methods)
        for methods in (["search"], None)
    )
    assert default.held_out_kl < 0.2 * plain.held_out_kl
    assert default.layers[-1].method == "rotate"


def test_rows_make_up_for_each_other_where_their_outputs_act_together():
    torch.manual_seed(0)
    weight, gradients = torch.randn(64, 64), torch.randn(500, 6) @ torch.randn(6, 64)
    coupling = Coupling.of((gradients.T @ gradients)[None])
    plain, coupled = round_to(weight, FOUR), coupling.round(weight, partial(round_to, layout=FOUR))
    errors = [
        (gradients @ (each.dequantize() - weight)).square().sum() for each in (plain, coupled)
    ]
    assert errors[1] < 0.5 * errors[0]
    assert Coupling.of(torch.eye(64)[None]) is None


def test_tunings_gradients_are_torchs_own():
    torch.manual_seed(0)
    for layout in (FOUR, Layout(bits=4)):
        matrix, x = round_to(torch.randn(8, 64), layout), torch.randn(2, 3, 64, requires_grad=True)
        scales = matrix.scales.float().requires_grad_()
        with torch.enable_grad():
            weight = matrix.values * scales.repeat_interleave(matrix.group, 1)
            ours, theirs = (
                torch.autograd.grad(y.square().sum(), (x, scales))
                for y in (scaled(x, scales, matrix), x @ weight.T)
            )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-2)


def test_tuning_is_kept_only_if_it_helps_and_stops_on_time(tmp_path, monkeypatch):
    model, rows = tiny_model("qwen2", num_hidden_layers=1), ROWS.view(64, 32)
    keys = {"methods": ["tune"], "bits_per_weight": 4.5}
    tuned = quantize(tmp_path, model, rows, **keys)
    assert tuned.held_out_kl == tuned.tuning.kl_after < 0.97 * tuned.tuning.kl_before
    assert stored_kl(tmp_path, model, rows) == tuned.held_out_kl

    monkeypatch.setattr(tuning, "RATE", 0.3)
    spoiled = quantize(tmp_path, model, FEW, **keys)
    assert spoiled.tuning.kl_after > spoiled.held_out_kl == stored_kl(tmp_path, model, FEW)
    hurried = quantize(tmp_path, model, FEW, **keys, tune_minutes=1e-9).tuning
    assert hurried.steps == 0 < hurried.planned_steps


def stored_kl(folder, model, rows):
    scheme = formats.get("executorch").scheme(Recipe.model_validate(GROUPED))
    weights = Weights(model.get_parameter, folder)
    return simulate(trace("tiny", model, 128), weights, scheme, split(rows)[1])["kl"]


@pytest.mark.parametrize(
    ("base", "grid", "dtype"),
    [
        ("xnnpack-8da4w", FOUR, torch.float32),
        ("awq", FOUR.but(groups=(64,)), torch.bfloat16),
        ("gguf-q4", FOUR.but(scale_type="float16", signed=True), torch.bfloat16),
        ("onnx-q8", FOUR.but(groups=(), scale_type="float16"), torch.float32),
    ],
)
def test_a_source_on_a_grid_keeps_it(tmp_path, base, grid, dtype):
    model = tiny_model("qwen2", num_hidden_layers=1)
    layers = {name: each for name, each in model.named_modules() if name.endswith("_proj")}
    for layer in layers.values():
        # Clipped and shrunk scales, as training leaves them: new ones by range would differ.
        matrix = round_to(layer.weight, grid, torch.ones(layer.in_features))
        layer.weight.copy_(matrix.dequantize().to(dtype))
    report = quantize(tmp_path, model, FEW, base=base)
    assert re.match(r"Kept the source's own \d-bit grid in 7 of", report.note)
    assert {each.method for each in report.layers if each.name in layers} == {"source grid"}
    for name, layer in layers.items():
        kept = Weights(model.get_parameter, tmp_path).matrix(name).dequantize()
        exact = dtype == torch.float32
        torch.testing.assert_close(kept, layer.weight, atol=0, rtol=0 if exact else 2**-7)


def test_a_two_stage_head_keeps_a_grid_of_groups(tmp_path):
    model = tiny_model("qwen2", num_hidden_layers=1)
    head = model.lm_head.weight
    head.copy_(round_to(head, FOUR, torch.ones(head.shape[1])).dequantize())
    quantize(tmp_path, model, FEW, base="xnnpack-8da4w")
    assert torch.equal(Weights(model.get_parameter, tmp_path).matrix("lm_head").dequantize(), head)


def test_a_grid_is_not_seen_where_there_is_none_nor_kept_past_a_limit(tmp_path):
    model = tiny_model("qwen2", num_hidden_layers=1).bfloat16().float()
    assert quantize(tmp_path, model, FEW, methods=[]).note is None
    for weight in model.model.layers[0].mlp.parameters():
        weight.copy_(round_to(weight, Layout(bits=8)).dequantize())
    report = quantize(tmp_path, model, FEW, methods=[], bits_per_weight=5)
    assert re.match("Did not keep the source's own 8-bit grid in 3 of .* max_size", report.note)
    assert report.bits_per_weight <= 5


def test_a_ladder_gives_each_matrix_the_step_that_it_needs():
    graph = trace("tiny", tiny_model("qwen2"), 128)
    allocation = Allocation(graph, formats.get("gguf").scheme(Recipe.model_validate("gguf-q4")))
    v, k = (f"model.layers.0.self_attn.{name}_proj" for name in "vk")
    needs = {v: 1000, k: 4, "lm_head": 30}
    costs = {
        name: {each: needs.get(name, 1) * 4.0**-each.bits for each in matrix.ladder}
        for name, matrix in allocation.matrices.items()
    }
    extra = (4 * 32 * 64 + 32 * 64 + 384 * 64 + 100) / 8e6
    ceiling = Ceiling(mb=sum(allocation.sizes_mb(allocation.smallest).values()) + extra)
    choice = allocation.climb(costs, allocation.smallest, ceiling)
    wider = {name: layout.bits for name, layout in choice.items() if layout.bits > 4}
    assert wider == {v: 8, k: 5, "lm_head": 5}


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
    for methods, bits in ((["gptq"], 8), (["awq"], 4)):  # AWQ shrinks those weights for nothing.
        report = quantize(tmp_path, model, ROWS[:8], methods=methods)
        assert {x.name: x.bits for x in report.layers}["model.layers.1.mlp.down_proj"] == bits
        assert 4.5 < report.bits_per_weight <= 5.25


def test_more_is_spent_only_where_the_gate_needs_it(tmp_path):
    sharp = quantize(tmp_path, tiny_model("llama", initializer_range=0.3))
    assert sharp.bits_per_weight > 5.25
    assert sharp.held_out_kl < 0.2


def test_learned_positions_past_the_calibration_rows_are_fitted_too(tmp_path, monkeypatch):
    """As in a trained table, near positions are alike, and far ones lie in other directions."""
    model, rows = tiny_model("gpt2", max_position_embeddings=128), ROWS.view(64, 32)
    directions = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    model.transformer.wpe.weight.copy_(directions.repeat_interleave(32, 0))

    def whole_context_kl(folder):
        quantize(folder, model, rows, bits_per_weight=4.5)
        scheme = formats.get("executorch").scheme(Recipe.model_validate(GROUPED))
        weights = Weights(model.get_parameter, folder)
        return simulate(trace("tiny", model, 128), weights, scheme, ROWS.flip(1)[:4])["kl"]

    spread = whole_context_kl(tmp_path / "spread")
    monkeypatch.setattr("edgeproof.quantize.model.spread_positions", lambda graph: graph)
    assert spread < whole_context_kl(tmp_path / "first") / 5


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
    for size in (None, "row"):
        with pytest.raises(InputError, match=r"^4-bit weights .* width, 80\. Use an 8-bit"):
            quantize(tmp_path, tiny_model(intermediate_size=80), group_size=size)


def test_a_long_row_is_split_and_every_window_starts_with_bos(tiny, tmp_path):
    tokenizer, text = Tokenizer(tiny()), passage("filler")[:3000]
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"text": text}))
    rows = calibration_rows(tiny_model(), tokenizer, RowFile(path), 10**6, seed=0)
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
