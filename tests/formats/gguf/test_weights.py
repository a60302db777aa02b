"""Every family's logits in llama.cpp, and the quantiser's integers in its blocks."""

import pytest
import torch
from edgeproof_llama import gguf

from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats import FORMATS
from edgeproof.formats.fallback import FallbackExport
from edgeproof.formats.gguf import fallback
from edgeproof.formats.gguf import format as target
from edgeproof.formats.gguf.blocks import Q4_0, Q5_0, Q6_K, Q8_0, TYPE_NAMES, pack
from edgeproof.formats.gguf.reorder import carried
from edgeproof.formats.gguf.runner import GgufRunner
from edgeproof.formats.gguf.sizes import head_of, q4_k_m_bits
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import Weights
from tests.formats.gguf.files import CONTEXT, exported, written
from tests.jobs import largest_kl, largest_kl_with_returns, random_tokens
from tests.models import FAMILIES, WINDOW, save, tiny_model
from tests.vocabularies import checkpoint_of

AS_LLAMA_CPP_HAS_THEM = {
    "gemma3": {"query_pre_attn_scalar": 16},
    "mistral": {"sliding_window": None},
    "gemma3n": {"laurel_rank": 64, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0}
    | {"activation_sparsity_pattern": [0.95] * 2, "vocab_size_per_layer_input": 384}
    | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5": {"linear_value_head_dim": 32},
}


def source_of(family, tmp_path, **changes):
    model = tiny_model(family, **AS_LLAMA_CPP_HAS_THEM.get(family, {}) | changes)
    return save(model, tmp_path / f"tiny-{family}")


@pytest.mark.parametrize("family", FAMILIES)
def test_fp16_gives_the_originals_logits_and_goes_back(family, tmp_path):
    export = exported(source_of(family, tmp_path), tmp_path / "work")
    target.accept(export.graph, export.tokenizer, export.recipe)
    runner = GgufRunner(written(export), CONTEXT)
    assert largest_kl(runner, export.model, random_tokens(CONTEXT), [1, 7, 40]) < 1e-3
    assert largest_kl_with_returns(runner, export.model, [1, 7, 20]) < 1e-3


@pytest.mark.parametrize("layout", [Q4_0, Q5_0, Q6_K, Q8_0], ids=TYPE_NAMES.values())
def test_blocks_hold_the_integers_exactly(layout):
    weight = torch.randn(5, 512, generator=torch.Generator().manual_seed(0))
    weight[1] = 0
    matrix = round_to(weight, layout, torch.ones(512))
    kind = gguf.GGMLQuantizationType[TYPE_NAMES[layout.bits]]
    read = gguf.dequantize(pack(matrix).numpy(), kind)
    assert torch.equal(torch.from_numpy(read), matrix.dequantize())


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
    parts = carried(Moving(move), "layers.0.weight", matrix, transposed=False)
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
    scheme, weights = target.scheme(export.recipe), export.weights
    found = quantize_model(export.graph, weights, scheme, export.recipe, rows)
    file = written(export)
    assert file.name == f"tiny-{family}-Q4_0.gguf"
    assert file.stat().st_size <= recipe["max_size"] * 1e6
    assert len({layer.bits for layer in found.layers}) > 1

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for layer in found.layers:
        tensor = stored.get(f"{names.get_name(layer.name)}.weight", stored["token_embd.weight"])
        read = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert tensor.tensor_type.name == TYPE_NAMES[layer.bits]
        assert sorted(read.tolist()) == sorted(weights.matrix(layer.name).dequantize().tolist())
    model = export.model
    matrices = {node.weight: weights.matrix(node.name) for node in export.graph.linears}
    matrices.setdefault(export.graph.embedding.weight, weights.matrix("embedding"))
    for name, parameter in model.named_parameters():
        parameter.data = matrices[name].dequantize() if name in matrices else weights.tensor(name)
    assert largest_kl(GgufRunner(file, CONTEXT), model, random_tokens(40), [1, 9]) < 0.01


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5", "gemma3n"])
def test_integers_that_the_converter_transposes_reorders_or_pads_stay_integers(family, tmp_path):
    short = {"vocab_size_per_layer_input": 368} if family == "gemma3n" else {}
    export = exported(source_of(family, tmp_path, **short), tmp_path / "work", "gguf-q8")
    quantize_model(export.graph, export.weights, target.scheme(export.recipe), export.recipe, None)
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
        scheme, recipe = target.scheme(export.recipe), export.recipe
        found = quantize_model(export.graph, export.weights, scheme, recipe, rows)
        file = written(export)
        kls[bits] = largest_kl(GgufRunner(file, CONTEXT), model, random_tokens(40), [1, 9])
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert [name for name, kind in types.items() if kind == "F16"] == [head_of(types)]
    assert file.stat().st_size / 1e6 == pytest.approx(sum(found.sizes_mb.values()), abs=0.025)
    assert kls[16] < kls[8] / 2


def test_the_default_size_is_that_of_llama_quantizes_mixture():
    """SmolLM2-135M's Q4_K_M has 103.5 MB of matrices."""
    shapes = {"attn_q": (576, 576), "attn_k": (192, 576), "attn_v": (192, 576)}
    shapes |= {"attn_output": (576, 576), "ffn_down": (576, 1536)}
    shapes |= {"ffn_gate": (1536, 576), "ffn_up": (1536, 576)}
    matrices = {f"blk.{at}.{name}": shape for at in range(30) for name, shape in shapes.items()}
    size = q4_k_m_bits(matrices | {"token_embd.weight": (49152, 576)}) / 8e6
    assert size == pytest.approx(103.5, abs=0.05)


def test_what_llama_cpp_would_run_wrongly_is_refused(tiny, tmp_path):
    export = exported(tiny("gemma3"), tmp_path / "gemma")
    with pytest.raises(InputError, match="query_pre_attn_scalar is 24"):
        target.accept(export.graph, export.tokenizer, export.recipe)
    FORMATS["gguf"].check_window(export.tokenizer, WINDOW)
    mistral = exported(tiny("mistral"), tmp_path / "mistral")
    with pytest.raises(InputError, match=f"without its sliding window of {WINDOW}"):
        FORMATS["gguf"].check_window(mistral.tokenizer, WINDOW)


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
        target.accept(export.graph, export.tokenizer, export.recipe)


def test_a_group_size_is_refused():
    with pytest.raises(ValueError, match="block types fix it"):
        Recipe.model_validate({"base": "gguf-q4", "group_size": 64})


def test_no_other_format_takes_an_fp16_head():
    with pytest.raises(ValueError, match="head_bits: 16 is for GGUF"):
        Recipe.model_validate({"base": "xnnpack-8da8w", "head_bits": 16})


def test_a_damaged_file_and_a_foreign_token_are_errors(tiny, tmp_path):
    file = written(exported(tiny("qwen2"), tmp_path / "work"))
    with pytest.raises(RunnerError, match="not in its vocabulary"):
        GgufRunner(file, CONTEXT).feed([1000])
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-4096])
    with pytest.raises(RunnerError, match=r"cannot load cut\.gguf.*corrupted or incomplete"):
        GgufRunner(cut, CONTEXT)


def without_a_graph(model, recipe, tmp_path):
    checkpoint = checkpoint_of(save(model, tmp_path / "tiny"))
    model, recipe = load_model(checkpoint), Recipe.model_validate(recipe)
    tokenizer = write_sidecars(checkpoint, model, tmp_path / "artifact")
    weights = Weights(model.get_parameter, tmp_path)
    return FallbackExport("tiny", model, weights, tokenizer, recipe, CONTEXT)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("recipe", "most"),
    [
        ("gguf-f16", 1e-3),
        ("gguf-q8", 0.02),
        ({"base": "gguf-q4", "max_size": 0.16}, 0.4),
        ({"base": "gguf-q4", "max_size": 0.185, "head_bits": 16}, 0.4),
    ],
)
def test_a_mixture_of_experts_is_rounded(recipe, most, tmp_path):
    source = without_a_graph(tiny_model("qwen3_moe", **EXPERTS), recipe, tmp_path)
    fallback.accept(source)
    found = fallback.quantize(source, None) if source.recipe.quantized else None
    fallback.write(source, tmp_path / "artifact")
    (file,) = (tmp_path / "artifact").glob("*.gguf")
    assert largest_kl(GgufRunner(file, CONTEXT), source.model, random_tokens(40), [1, 9]) < most
    if source.recipe.max_size:
        assert file.stat().st_size / 1e6 <= sum(found.sizes_mb.values()) <= source.recipe.max_size
        bits = {layer.name: layer.bits for layer in found.layers}
        assert ("output.weight" in bits) == (source.recipe.head_bits < 16)
        assert bits["blk.0.attn_k.weight"] > bits["blk.0.ffn_up_exps.weight"]


def test_a_family_that_llama_cpp_lacks_is_refused(tmp_path):
    source = without_a_graph(tiny_model("helium"), "gguf-f16", tmp_path)
    with pytest.raises(InputError, match=r"llama\.cpp does not know HeliumForCausalLM"):
        fallback.accept(source)
