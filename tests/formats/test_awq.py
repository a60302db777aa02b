import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.verdict import judge
from edgeproof.config.gates import BUDGETS
from edgeproof.errors import InputError, RunnerError
from edgeproof.formats.awq import format as awq
from edgeproof.formats.awq import packing
from edgeproof.formats.awq.format import check_runtime, load
from edgeproof.formats.interface import Subject
from edgeproof.graph.trace import trace
from edgeproof.quantize.graph_network import Simulation
from edgeproof.quantize.layout import Layout
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.store import Weights
from edgeproof.workspace import Workspace
from tests.jobs import build, largest_kl, lowered, planned, random_tokens
from tests.models import FAMILIES, save, tiny_model
from tests.quantize.networks import scheme

pytestmark = pytest.mark.in_process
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


def test_gptqmodel_unpacks_our_gemm_integers():
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    packed = packing.gemm(matrix(4))
    weight = dequantize_gemm(packed["qweight"], packed["qzeros"], packed["scales"].float(), 4, 32)
    assert torch.equal(weight.T.float(), matrix(4).dequantize())


LOADED_QUANTISED = [family for family in FAMILIES if family != "gpt2"]


def test_conv1d_layers_are_refused_before_quantising(tiny):
    with pytest.raises(InputError, match=r"transformer.h.0.attn.c_attn is a Conv1D"):
        lowered(tiny("gpt2"), "awq")


@pytest.mark.parametrize(
    ("recipe", "family"),
    [("awq", family) for family in LOADED_QUANTISED]
    + [
        ("awq-gemm", f)
        for f in ("gemma3", "cohere2", "llama", "qwen2", "gemma4", "lfm2", "qwen3_5")
    ],
)
def test_transformers_computes_what_the_quantiser_stored(tmp_path, family, recipe):
    model = wide_enough(family)
    job = (save(model, tmp_path), {"base": recipe} | QUICK)
    folder, plan, workspace = lowered(*job), planned(*job), Workspace.open()
    runner = load(folder / "model.safetensors", 128)
    weights = Weights(model.get_parameter, workspace.place("quantize", plan.stage_keys["quantize"]))
    graph, tokens = trace("tiny", model.requires_grad_(False), 128), random_tokens(64)
    stored = Simulation(graph, weights, scheme(plan.job.recipe)).run(torch.tensor([tokens]))[0]
    # All that is left is the rounding of products to 16 bits.
    assert (runner.feed(tokens, keep=64) - stored).norm() < 0.03 * stored.norm()
    assert (
        "lm_head.weight" in load_file(folder / "model.safetensors")
    ) != model.config.tie_word_embeddings


@pytest.mark.in_children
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


@pytest.fixture
def failures(tiny, tmp_path):
    def check(**generation):
        folder = shutil.copytree(lowered(tiny(), {"base": "awq"} | QUICK), tmp_path / "copy")
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | generation))
        subject = Subject(folder / "model.safetensors", 128, Tokenizer(tiny()), None, tmp_path)
        checks = [judge(each, BUDGETS["4bit"]) for each in check_runtime(subject).measurements]
        return [check.key or check.detail for check in checks if check.status == "failed"]

    return check


def test_a_generation_config_that_lacks_a_stop_token_fails(failures):
    assert failures(eos_token_id=1) == ["it runs on after <end_of_turn>"]


def test_a_generation_config_that_transformers_rejects_fails(failures):
    with pytest.raises(RunnerError, match="transformers cannot"):
        failures(repetition_penalty=-1.0)


def test_a_default_loading_that_computes_otherwise_fails(failures, monkeypatch):
    from_pretrained = awq._from_pretrained

    def misread(folder, **options):
        model = from_pretrained(folder, **options)
        model.model.norm.weight.data += 0 if options else 1
        return model

    monkeypatch.setattr(awq, "_from_pretrained", misread)
    assert failures() == ["max_runtime_kl"]


def reaching(peak, folder):
    """A Llama with one channel of its residual stream at about this value."""
    model = tiny_model("llama", mlp_bias=True)
    model.model.layers[0].mlp.down_proj.bias.data[3] = peak
    return save(model, folder)


def test_gemm_is_refused_before_quantising_if_activations_overflow_fp16(tmp_path):
    source = reaching(70_000, tmp_path)
    message = r"reach 70,0\d\d at model\..*fp16.*65,504\. Use the awq recipe"
    with pytest.raises(InputError, match=message):
        lowered(source, {"base": "awq-gemm"} | QUICK)
    assert (lowered(source, {"base": "awq"} | QUICK) / "model.safetensors").is_file()


def test_a_gemm_file_is_held_to_fp16s_range_and_no_less(tmp_path):
    source = reaching(60_000, tmp_path / "source")
    folder = shutil.copytree(lowered(source, {"base": "awq-gemm"} | QUICK), tmp_path / "file")
    file = folder / "model.safetensors"

    def status():
        evidence = check_runtime(Subject(file, 128, Tokenizer(source), None, tmp_path))
        return {each.name: each.status for each in evidence.measurements}["activations fit fp16"]

    assert status() == "passed"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.bias"][3] = 10_000
    save_file(tensors, file, metadata={"format": "pt"})
    assert status() == "failed"
