"""Every family's logits in llama.cpp, and the quantiser's integers in its blocks."""

import shutil

import pytest
import torch
from edgeproof_llama import gguf

from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.checks.divergence import kl_between
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.gguf import format as target
from edgeproof.formats.gguf.block_types import IQ4_NL, IQ4_XS, NAMES, Q4_K, Q5_0
from edgeproof.formats.gguf.refusals import refuse_lost_window
from edgeproof.formats.gguf.reorder import reordered
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.interface import Export
from edgeproof.quantize.goal import Goal
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.simulate import QuantizedKernels
from edgeproof.quantize.store import Weights
from tests.formats.gguf.files import CONTEXT, exported, written
from tests.jobs import largest_kl, largest_kl_with_returns, random_tokens
from tests.models import FAMILIES, WINDOW, save, tiny_model
from tests.trained import MIXTURE, text_rows, trained_model
from tests.vocabularies import checkpoint_of

AS_LLAMA_CPP_HAS_THEM = {
    "gemma3": {"query_pre_attn_scalar": 16},
    "mistral": {"sliding_window": None},
    "gemma3n": {"laurel_rank": 64, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0}
    | {"activation_sparsity_pattern": [0.95] * 2, "vocab_size_per_layer_input": 384}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5": {"linear_value_head_dim": 32},
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
WIDE |= {"initializer_range": 0.05}


def source_of(family, tmp_path, **changes):
    model = tiny_model(family, **AS_LLAMA_CPP_HAS_THEM.get(family, {}) | changes)
    return save(model, tmp_path / f"tiny-{family}")


@pytest.mark.parametrize("family", FAMILIES)
def test_fp16_gives_the_originals_logits_and_goes_back(family, tmp_path):
    export = exported(source_of(family, tmp_path), tmp_path / "work")
    target.accept(export)
    runner = GgufRunner(written(export), CONTEXT)
    assert largest_kl(runner, export.model, random_tokens(CONTEXT), [1, 7, 40]) < 1e-3
    assert largest_kl_with_returns(runner, export.model, [1, 7, 20]) < 1e-3


class Moving:
    def __init__(self, move):
        self.modify_tensors = lambda tensor, name, layer: move(tensor).items()
        self._tensor_requires_f32 = lambda name, layer, axes: name == "router"


@pytest.mark.parametrize(
    ("move", "exact"),
    [
        (lambda x: {"a": x.flip(0)}, True),
        (lambda x: {"a": x[:2], "b": x[2:]}, True),
        (lambda x: {"a": x.roll(32, 1)}, True),
        (lambda x: {"a": x.roll(8, 1)}, False),
        (lambda x: {"a": x.T}, False),
        (lambda x: {"a": x * 0.5}, False),
        (lambda x: {"router": x}, False),
        (lambda x: {}, False),
    ],
)
def test_integers_follow_the_converters_moves_or_are_left_to_it(move, exact):
    matrix = round_to(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), Q5_0)
    parts = reordered(Moving(move), "layers.0.weight", matrix, transposed=False)
    assert bool(parts) == exact
    for name, part in (parts or {}).items():
        assert torch.equal(part.dequantize(), move(matrix.dequantize())[name])


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_calibrated_file_is_the_quantisers_model_within_max_size(family, tmp_path):
    """Llama's rows are permuted, and Gemma's norms are shifted, after AWQ has changed them."""
    recipe = {"base": "gguf-q4", "max_size": 0.15 if family == "llama" else 0.115}
    source = source_of(family, tmp_path, intermediate_size=256)
    export = exported(source, tmp_path / "work", recipe)
    rows = torch.tensor([random_tokens(32, seed) for seed in range(16)])
    weights = export.weights
    found = quantize_model(target.network(export), export.recipe, rows)
    file = written(export)
    assert file.stat().st_size <= recipe["max_size"] * 1e6
    assert len({layer.bits for layer in found.layers}) > 1

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for layer in found.layers:
        tensor = stored.get(f"{names.get_name(layer.name)}.weight", stored["token_embd.weight"])
        read = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert tensor.tensor_type.name == NAMES[weights.matrix(layer.name).layout]
        assert sorted(read.tolist()) == sorted(weights.matrix(layer.name).dequantize().tolist())
    model = export.model
    matrices = {node.weight: weights.matrix(node.name) for node in export.graph.linears}
    matrices.setdefault(export.graph.embedding.weight, weights.matrix("embedding"))
    for name, parameter in model.named_parameters():
        parameter.data = matrices[name].dequantize() if name in matrices else weights.tensor(name)
    assert largest_kl(GgufRunner(file, CONTEXT), model, random_tokens(40), [1, 9]) < 0.01


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"base": "gguf-q3", "bits_per_weight": 3.5}, "q3-Q3_K_M"),
        ({"base": "gguf-q4", "bits_per_weight": 4.25}, "IQ4_XS"),
        ({"base": "gguf-q4"}, "Q4_K_M"),
    ],
)
def test_wide_rows_take_large_blocks_and_the_file_is_named_for_them(keys, name, tmp_path):
    """AWQ divides the offsets of a matrix that is stored already, and the converter permutes it."""
    source = source_of("llama", tmp_path, **WIDE)
    export = exported(source, tmp_path / "work", keys)
    network = target.network(export)
    rows = torch.tensor([random_tokens(32, seed) for seed in range(16)])
    found = quantize_model(network, export.recipe, rows, Goal(max_kl=10, min_top1=0))
    file = written(export)
    assert file.name == f"tiny-llama-{name}.gguf"
    assert file.stat().st_size / 1e6 <= sum(found.sizes_mb.values())
    simulated = network.logits(TEXT, QuantizedKernels(network.weights, network.scheme))
    original = export.model(TEXT).logits.flatten(0, 1)
    actual = logits_in(file)
    assert kl_between(simulated.flatten(0, 1), actual) < 0.1 * kl_between(original, actual)


def test_an_outlier_spoils_a_large_blocks_input_so_its_matrix_takes_small_blocks(tmp_path):
    model = tiny_model("llama", **WIDE)
    model.model.norm.weight.data[0], model.lm_head.weight.data[:, 0] = 200, 0
    source = save(model, tmp_path / "tiny")
    rows = torch.tensor([random_tokens(32, seed) for seed in range(16)])
    original = model(TEXT).logits.detach().flatten(0, 1)

    def head_and_kl(*tables):
        export = exported(source, tmp_path / str(len(tables)), {"base": "gguf-q4", "max_size": 9})
        network = target.network(export)
        network.scheme = network.scheme.but(tables=tables)
        quantize_model(network, export.recipe, rows, Goal(max_kl=10, min_top1=0))
        simulated = network.logits(TEXT, QuantizedKernels(network.weights, network.scheme))
        kl = kl_between(original, logits_in(written(export)))
        assert kl_between(original, simulated.flatten(0, 1)) == pytest.approx(kl, rel=0.2)
        return network.weights.matrix("lm_head").layout, kl

    _, in_large_blocks = head_and_kl(Q4_K)
    head, kl = head_and_kl(IQ4_XS, IQ4_NL, Q4_K)
    assert head == IQ4_NL
    assert kl < in_large_blocks / 2


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5", "gemma3n"])
def test_integers_that_the_converter_transposes_reorders_or_pads_stay_integers(family, tmp_path):
    short = {"vocab_size_per_layer_input": 368} if family == "gemma3n" else {}
    export = exported(source_of(family, tmp_path, **short), tmp_path / "work", "gguf-q8")
    quantize_model(target.network(export), export.recipe, None)
    file = written(export)
    halves = [t.name for t in gguf.GGUFReader(file).tensors if t.tensor_type.name == "F16"]
    assert not [name for name in halves if "altup" not in name and "ssm_" not in name]
    assert largest_kl(GgufRunner(file, CONTEXT), export.model, random_tokens(40), [1, 9]) < 0.05


@pytest.mark.parametrize("base", ["gguf-q8", "gguf-q4"])
@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_an_fp16_head_is_not_spoiled_by_an_outlier_in_its_input(family, base, tmp_path):
    """As in GPT-2, one huge number adds the same to every logit, and takes its block's range."""
    model = tiny_model(family)
    model.model.norm.weight.data[0], model.lm_head.weight.data[:, 0] = 1000, 2**-4
    source, kls = save(model, tmp_path / "tiny"), {}
    rows = torch.tensor([random_tokens(32, seed) for seed in range(16)])
    for bits in (8, 16):
        export = exported(source, tmp_path / str(bits), {"base": base, "head_bits": bits})
        found = quantize_model(target.network(export), export.recipe, rows)
        file = written(export)
        kls[bits] = largest_kl(GgufRunner(file, CONTEXT), model, random_tokens(40), [1, 9])
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    head = "token_embd.weight" if family == "qwen2" else "output.weight"
    assert [name for name, kind in types.items() if kind == "F16"] == [head]
    assert file.stat().st_size / 1e6 == pytest.approx(sum(found.sizes_mb.values()), abs=0.025)
    assert kls[16] < kls[8] / 2


def test_what_llama_cpp_would_run_wrongly_is_refused(tiny, tmp_path):
    export = exported(tiny("gemma3"), tmp_path / "gemma")
    with pytest.raises(InputError, match="query_pre_attn_scalar is 24"):
        target.accept(export)
    refuse_lost_window(export.tokenizer, WINDOW)
    mistral = exported(tiny("mistral"), tmp_path / "mistral")
    with pytest.raises(InputError, match=f"without its sliding window of {WINDOW}"):
        target.accept(mistral)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3n", "laurel_rank", 32),
        ("gemma3n", "activation_sparsity_pattern", [0.95, 0.0]),
        ("qwen3_5", "linear_value_head_dim", 16),
    ],
)
def test_a_size_that_llama_cpp_ignores_is_refused(family, key, value, tmp_path):
    export = exported(source_of(family, tmp_path, **{key: value}), tmp_path / "work")
    with pytest.raises(InputError, match=rf"{key} is .*, and llama\.cpp would take"):
        target.accept(export)


def test_a_group_size_is_refused():
    with pytest.raises(ValueError, match="block types fix it"):
        Recipe.model_validate({"base": "gguf-q4", "group_size": 64})


def test_no_other_format_takes_an_fp16_head():
    with pytest.raises(ValueError, match=r"head_bits\s+Input should be 4 or 8"):
        Recipe.model_validate({"base": "xnnpack-8da8w", "head_bits": 16})


def test_a_damaged_file_and_a_foreign_token_are_errors(tiny, tmp_path):
    file = written(exported(tiny("qwen2"), tmp_path / "work"))
    with pytest.raises(RunnerError, match="not in its vocabulary"):
        GgufRunner(file, CONTEXT).feed([1000])
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-4096])
    with pytest.raises(RunnerError, match=r"cannot load cut\.gguf.*corrupted or incomplete"):
        GgufRunner(cut, CONTEXT)


def without_a_graph(source, recipe, folder):
    checkpoint = checkpoint_of(source)
    model = load_model(checkpoint)
    shutil.rmtree(folder / "artifact", ignore_errors=True)
    tokenizer = write_sidecars(checkpoint, model, folder / "artifact")
    weights = Weights(model.get_parameter, folder)
    return Export(None, weights, model, tokenizer, Recipe.model_validate(recipe), CONTEXT)


def by_the_fallback(source, recipe, rows, folder):
    """The file, the quantiser's record, and the logits that it simulates for `TEXT`."""
    export = without_a_graph(source, recipe, folder)
    network = target.network(export)
    record = quantize_model(network, export.recipe, rows)
    simulated = network.logits(TEXT, QuantizedKernels(network.weights, network.scheme))
    return written(without_a_graph(source, recipe, folder)), record, simulated.flatten(0, 1)


def logits_in(file):
    runner = GgufRunner(file, CONTEXT)
    logits = []
    for row in TEXT.tolist():
        runner.reset()
        logits.append(runner.feed(row, keep=len(row)))
    return torch.cat(logits)


TEXT = text_rows(32, seed=2)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A trained one, with two of its four experts for a token, and its logits for `TEXT`."""
    source = save(trained_model("qwen3_moe").bfloat16(), tmp_path_factory.mktemp("mixture"))
    return source, load_model(checkpoint_of(source))(TEXT).logits.flatten(0, 1)


def test_a_mixture_of_experts_in_fp16_gives_the_originals_logits(mixture, tmp_path):
    source, original = mixture
    export = without_a_graph(source, "gguf-f16", tmp_path)
    target.accept(export)
    assert kl_between(original, logits_in(written(export))) < 1e-4


def test_a_mixture_of_experts_is_calibrated(mixture, tmp_path):
    source, original = mixture
    kls = []
    for methods in ([], None):
        recipe = {"base": "gguf-q4", "methods": methods, "bits_per_weight": 4.5}
        file, record, simulated = by_the_fallback(source, recipe, text_rows(64, 1), tmp_path)
        actual = logits_in(file)
        kls.append(kl_between(original, actual))
        assert kl_between(simulated, actual) < 0.3 * kls[-1]
    assert kls == pytest.approx([0.0048, 0.0017], rel=0.3)
    experts = [layer for layer in record.layers if "experts" in layer.name]
    assert [layer.method for layer in experts] == 4 * ["search+gptq"]


@pytest.mark.parametrize(
    "keys", [{"max_size": 0.115}, {"max_size": 0.14, "head_bits": 16}, {"max_kl": 5e-4}]
)
def test_a_mixture_of_experts_keeps_its_limits(mixture, keys, tmp_path):
    source, original = mixture
    file, record, _ = by_the_fallback(
        source, {"base": "gguf-q4"} | keys, text_rows(32, 1), tmp_path
    )
    assert file.stat().st_size / 1e6 <= sum(record.sizes_mb.values()) <= keys.get("max_size", 1)
    assert record.held_out_kl <= keys.get("max_kl", 0.003)
    assert kl_between(original, logits_in(file)) < 2 * keys.get("max_kl", 0.002)
    assert len({layer.bits for layer in record.layers}) > 1
    halves = [t.name for t in gguf.GGUFReader(file).tensors if t.tensor_type.name == "F16"]
    assert halves == (["output.weight"] if "head_bits" in keys else [])


def test_a_matrix_that_the_converter_transposes_is_rounded_as_the_file_has_it(tmp_path):
    """Latent attention's keys are half of a matrix, and the file holds that half transposed."""
    shape = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
    shape |= {"qk_rope_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    shape |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny_model("deepseek_v3", **shape, n_group=1, topk_group=1, initializer_range=0.05)
    source = save(model, tmp_path / "tiny")
    file, record, _ = by_the_fallback(source, "gguf-q4", text_rows(16, 1), tmp_path)
    searched = {layer.name for layer in record.layers if layer.name.startswith("blk.")}
    assert searched == {f"blk.{at}.attn_{half}_b.weight" for at in (0, 1) for half in "kv"}
    assert "F16" not in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert file.stat().st_size / 1e6 <= sum(record.sizes_mb.values())
    assert kl_between(model(TEXT).logits.flatten(0, 1).detach(), logits_in(file)) < 0.003


def test_routing_weights_that_llama_cpp_would_normalise_are_refused(tmp_path):
    model = tiny_model("qwen3_moe", **MIXTURE, norm_topk_prob=False)
    export = without_a_graph(save(model, tmp_path / "tiny"), "gguf-f16", tmp_path)
    with pytest.raises(InputError, match=r"norm_topk_prob is False, and llama\.cpp would take"):
        target.accept(export)


def test_a_family_that_llama_cpp_lacks_is_refused(tmp_path):
    export = without_a_graph(save(tiny_model("helium"), tmp_path / "tiny"), "gguf-f16", tmp_path)
    with pytest.raises(InputError, match=r"llama\.cpp does not know HeliumForCausalLM"):
        target.accept(export)
