import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from edgeproof.formats.awq import packing
from edgeproof.formats.awq.format import load
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import round_to
from tests.jobs import build, largest_kl, lowered, random_tokens
from tests.models import FAMILIES, save, tiny_model

QUICK = {"calibration_tokens": 1024}


def wide_enough(family):
    """The usual tiny Gemma 3 has 16 key outputs, too few for the GEMM layout."""
    return tiny_model(family, **({"head_dim": 32} if family == "gemma3" else {}))


def matrix(bits):
    weight = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    return round_to(weight, Layout(bits=bits, groups=(32,), scale_type="float16"))


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_unpacks_our_integers(bits):
    from compressed_tensors.compressors import unpack_from_int32

    packed = packing.compressed_tensors(matrix(bits))
    unpacked = unpack_from_int32(packed["weight_packed"], bits, torch.Size([16, 64]))
    assert torch.equal(unpacked, matrix(bits).values)


def test_gptqmodel_unpacks_our_integers():
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    packed = packing.gemm(matrix(4))
    weight = dequantize_gemm(packed["qweight"], packed["qzeros"], packed["scales"].float(), 4, 32)
    assert torch.equal(weight.T.float(), matrix(4).dequantize())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recipe", ["awq", "awq-gemm"])
def test_transformers_loads_every_family(tmp_path, family, recipe):
    model = wide_enough(family)
    folder = lowered(save(model, tmp_path), {"base": recipe} | QUICK)
    runner = load(folder / "model.safetensors", 128)
    tokens = torch.tensor([random_tokens(64)])
    expected = model(tokens).logits[0].detach()
    actual = runner.feed(tokens[0].tolist(), keep=64)
    assert (actual - expected).norm() < 0.5 * expected.norm()
    assert (
        "lm_head.weight" in load_file(folder / "model.safetensors")
    ) != model.config.tie_word_embeddings


@pytest.mark.parametrize("recipe", ["awq", "awq-gemm"])
def test_passes_its_gates(tmp_path, recipe):
    outcome = build(save(wide_enough("gemma3"), tmp_path), {"base": recipe} | QUICK)
    assert outcome.status == "passed", outcome.manifest.reason
    predicted = sum(outcome.manifest.quantization.sizes_mb.values())
    assert predicted - 0.07 < outcome.manifest.metrics["size_mb"] <= predicted


@pytest.mark.parametrize("family", ["gemma3", "cohere2", "qwen2"])
def test_the_checks_compute_in_fp32_on_the_matrices_that_users_load(tiny, family):
    folder = lowered(tiny(family), {"base": "awq"} | QUICK)
    runner, tokens = load(folder / "model.safetensors", 128), random_tokens(64)
    assert {p.dtype for p in runner.model.parameters() if p.dim() > 1} == {torch.bfloat16}
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    loaded(torch.tensor([[0]]))
    dense = tiny_model(family)
    assert not dense.load_state_dict(loaded.state_dict(), strict=False).missing_keys
    assert largest_kl(runner, dense, tokens, [9, 1]) < 1e-9


def test_rope_reads_the_same_from_either_version_of_the_keys(tmp_path):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
    }
    folder = lowered(
        save(tiny_model(rope_parameters=rope), tmp_path / "m"), {"base": "awq"} | QUICK
    )
    config = json.loads((folder / "config.json").read_text())
    assert AutoConfig.from_pretrained(folder).rope_parameters == rope
    del config["rope_parameters"]
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (5e5, 2e3)
    assert AutoConfig.for_model(**config).rope_parameters == rope
