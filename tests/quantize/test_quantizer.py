import json
import re
from copy import deepcopy
from functools import partial

import pytest
import torch

from edgeproof.checkpoint.matmul import add_gram_, mirror_
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import kl_between
from edgeproof.checks.probes import passage
from edgeproof.config.recipe import Recipe
from edgeproof.config.rows import RowFile
from edgeproof.errors import InputError
from edgeproof.formats.executorch.writing.lower import write_pte
from edgeproof.graph.evaluate import Evaluator
from edgeproof.graph.trace import trace
from edgeproof.quantize import fitting, graph_network
from edgeproof.quantize.allocation import allocate
from edgeproof.quantize.awq import find_fold
from edgeproof.quantize.calibration import calibration_rows
from edgeproof.quantize.coupling import Coupling
from edgeproof.quantize.gptq import ExpertFactors, Factor, damp, expert_hessians, gptq
from edgeproof.quantize.graph_inventory import inventory_of
from edgeproof.quantize.graph_network import Simulation
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.scales import two_levels
from edgeproof.quantize.size import SizeLimit, SizeModel
from edgeproof.quantize.store import Weights
from tests.jobs import build, random_tokens
from tests.models import BOS, FAMILIES, tiny_model
from tests.quantize.networks import quantized, scheme
from tests.trained import text_rows, trained_model

pytestmark = pytest.mark.in_process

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
    return quantized(model, keys if "base" in keys else GROUPED | keys, rows, folder)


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


def test_each_expert_is_fitted_to_the_tokens_that_reach_it():
    torch.manual_seed(0)
    weight = torch.randn(48, 3 * 64)
    x = torch.zeros(1000, 3 * 64)  # No token reaches the last.
    x[:500, :64] = torch.randn(500, 8) @ torch.randn(8, 64)
    x[500:, 64:128] = torch.randn(500, 8) @ torch.randn(8, 64)
    fitted = gptq(weight, ExpertFactors.of(expert_hessians(x, 3)), FOUR, search=False)
    errors = [each.dequantize() - weight for each in (fitted, round_to(weight, FOUR))]
    assert (x @ errors[0].T).square().sum() < 0.4 * (x @ errors[1].T).square().sum()
    assert torch.equal(errors[0][:, 128:], errors[1][:, 128:])


@pytest.mark.parametrize("family", FAMILIES)
def test_folding_scales_without_rounding_leaves_the_logits_unchanged(tmp_path, family):
    model = tiny_model(family)
    graph, weights = trace("tiny", model, 128), Weights(model.get_parameter, tmp_path)
    folds = [(unit, find_fold(graph, unit)) for unit in inventory_of(graph).units]
    for unit, fold in folds:
        if fold:
            scale = fold.pooled(torch.rand(unit.width) * 3 + 0.3)[fold.channels]
            fold.apply(scale, weights)
            for matrix in unit.matrices:
                weights.put_tensor(matrix.weight, weights.tensor(matrix.weight) * scale)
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
        ("lfm2", "onnx-q4"),
        ("qwen3_5", "gguf-q4"),
        ("gpt2", "onnx-q4"),
    ],
)
def test_each_kind_of_layer_is_fitted_in_some_scheme(tmp_path, family, base):
    """A random model has nothing to learn for other text, so one row is trained on and held out."""
    model = tiny_model(family)
    rows = FEW[:1].repeat(8, 1)
    plain = quantize(tmp_path, model, rows, base=base, bits_per_weight=4.5, methods=[])
    fitted = quantize(tmp_path, model, rows, base=base, bits_per_weight=4.5)
    assert fitted.held_out_kl < 0.8 * plain.held_out_kl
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


def test_the_factor_is_of_the_damped_hessian():
    torch.manual_seed(0)
    x = torch.randn(300, 200) * torch.rand(200)
    hessian = torch.zeros(200, 200)
    for batch in x.split(100):
        add_gram_(hessian, batch.T.contiguous())
    torch.testing.assert_close(mirror_(hessian), x.T @ x, atol=1e-3, rtol=1e-4)

    scale = torch.rand(200) + 0.5
    factor = Factor.of(hessian).scaled(scale)
    damped = damp(hessian) / scale / scale[:, None]
    product = factor.feedback.T @ (factor.costs[:, None] * factor.feedback)
    torch.testing.assert_close(product, damped[factor.order][:, factor.order], atol=1e-2, rtol=1e-3)
    torch.testing.assert_close(factor.solve(x[:4]) @ damped, x[:4], atol=1e-3, rtol=1e-3)


def test_a_layer_makes_up_for_the_error_in_the_residual_stream(tmp_path, monkeypatch):
    rows = text_rows(32, seed=1)
    aware = quantize(tmp_path, trained_model(), rows, bits_per_weight=4.5)
    monkeypatch.setattr(graph_network.GraphPass, "residual_of", lambda self, unit: None)
    unaware = quantize(tmp_path, trained_model(), rows, bits_per_weight=4.5)
    assert aware.held_out_kl < 0.95 * unaware.held_out_kl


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


def test_each_matrix_gets_the_layout_that_it_needs():
    inventory = inventory_of(trace("tiny", tiny_model("qwen2"), 128))
    sizes = SizeModel(inventory, scheme(Recipe.model_validate("gguf-q4")))
    v, k = (f"model.layers.0.self_attn.{name}_proj" for name in "vk")
    needs = {v: 1000, k: 4, "lm_head": 30}
    costs = {
        name: {each: needs.get(name, 1) * 4.0**-each.bits for each in layouts}
        for name, layouts in sizes.layouts.items()
    }
    extra = (4 * 32 * 64 + 32 * 64 + 384 * 64 + 100) / 8e6
    limit = SizeLimit(mb=sizes.total_mb(sizes.narrowest) + extra)
    choice = allocate(sizes, costs, sizes.narrowest, limit)
    wider = {name: layout.bits for name, layout in choice.items() if layout.bits > 4}
    assert wider == {v: 8, k: 5, "lm_head": 5}


def test_the_same_rows_give_the_same_bytes(tmp_path):
    first, second = (quantize(tmp_path / name, tiny_model("qwen3"), FEW) for name in "ab")
    assert first == second
    for path in (tmp_path / "a").iterdir():
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()


def test_a_method_that_does_worse_than_rounding_is_dropped(tmp_path, monkeypatch):
    plain = quantize(tmp_path, tiny_model(), FEW, methods=[], bits_per_weight=4.5)
    monkeypatch.setattr(fitting, "gptq", lambda weight, _, layout, __: round_to(2 * weight, layout))
    spoiled = quantize(tmp_path, tiny_model(), FEW, bits_per_weight=4.5)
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

    def whole_context_kl(folder, route="direct"):
        quantize(folder, deepcopy(model), rows, bits_per_weight=4.5, route=route)
        graph = trace("tiny", model, 128)
        weights = Weights(model.get_parameter, folder)
        simulation = Simulation(graph, weights, scheme(Recipe.model_validate(GROUPED)))
        tokens = ROWS.flip(1)[:4]
        return kl_between(model(tokens).logits.flatten(0, 1), simulation.run(tokens).flatten(0, 1))

    spread = max(whole_context_kl(tmp_path / route, route) for route in ("direct", "second"))
    monkeypatch.setattr(graph_network, "spread_positions", lambda graph: graph)
    assert spread < whole_context_kl(tmp_path / "first") / 5


def test_a_tighter_kl_takes_more_bits(tmp_path):
    loose, tight = (quantize(tmp_path, tiny_model(), max_kl=limit) for limit in (0.1, 0.004))
    assert loose.bits_per_weight == 4.5 < tight.bits_per_weight < 8.4
    assert tight.held_out_kl <= 0.004


def test_a_size_that_cannot_be_met_names_one_that_can(tmp_path):
    model = tiny_model()
    with pytest.raises(InputError, match=r"max_size: 0\.01 MB cannot be met") as refusal:
        quantize(tmp_path, model, FEW, base="xnnpack-8da4w", max_size=0.01)
    limit = float(re.search(r"takes ([\d.]+) MB", str(refusal.value))[1]) + 0.02
    report = quantize(tmp_path, model, FEW, base="xnnpack-8da4w", max_size=limit)
    assert {layer.bits for layer in report.layers} == {4, 8}
    weights = Weights(model.get_parameter, tmp_path)
    write_pte(tmp_path / "model.pte", trace("tiny", model, 128), weights, 128, 128, BOS, [1])
    assert (tmp_path / "model.pte").stat().st_size / 1e6 <= limit


def test_a_kl_that_cannot_be_met_names_one_that_can(tmp_path):
    with pytest.raises(InputError, match=r"max_kl: 1e-07 cannot be met.*Allow about") as refusal:
        quantize(tmp_path, tiny_model(), FEW, max_kl=1e-7)
    offered = float(re.search(r"about (\S+):", str(refusal.value))[1])
    assert quantize(tmp_path, tiny_model(), FEW, max_kl=offered).held_out_kl <= offered


def test_a_group_that_does_not_divide_a_width_is_refused(tmp_path):
    with pytest.raises(
        InputError, match=r"group_size: 128 does not divide this model's width, 64\. Use 32 or 64"
    ):
        quantize(tmp_path, tiny_model(), group_size=128)
    with pytest.raises(InputError, match=r"^group_size: 4-bit weights .* width, 80\. Remove"):
        quantize(tmp_path, tiny_model(intermediate_size=80), group_size="row")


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
    recipe = {"base": "xnnpack-8da4w", "calibration": tmp_path / "chat.jsonl", "max_size": 0.3}
    manifest = build(tiny(), recipe, evaluation=tmp_path / "held.txt").manifest
    assert manifest.quantization.calibration.endswith("tokens of chat.jsonl")
    assert 0 < manifest.metrics["kl_evaluation"] != manifest.metrics["kl"]
    assert [check.status for check in manifest.checks if check.name == "size"] == ["passed"]
    assert str(tmp_path) not in manifest.model_dump_json()
