"""What `mlx_lm.fuse` saves gives the logits of the model that it read."""

import re

import pytest
import torch
from safetensors.torch import save_file

from edgeproof.checkpoint.mlx import STEPS
from edgeproof.errors import InputError
from tests.checkpoint.test_fine_tunes import assert_same, loaded
from tests.checkpoint.test_sources import edit
from tests.checkpoint.test_text_half import whole
from tests.models import FAMILIES, save, tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8}
GRANITE = MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
DELTA = FAMILIES["qwen3_5"][1]
MODELS = {
    "gemma4": ("gemma4", EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "gpt2": ("gpt2", {}),
    "granite 4": ("granitemoehybrid", GRANITE | {"num_local_experts": 0}),
    "granite 4 with experts": ("granitemoehybrid", GRANITE | EXPERTS),
    "granitemoe": ("granitemoe", EXPERTS),
    "lfm2": ("lfm2", {}),
    "lfm2_moe": ("lfm2_moe", FAMILIES["lfm2"][1] | EXPERTS | {"num_dense_layers": 1}),
    "mamba": ("mamba", {}),
    "mamba2": ("mamba2", {"num_heads": 8, "n_groups": 1, "state_size": 8}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2_moe": ("qwen2_moe", EXPERTS),
    "qwen3_5": ("qwen3_5", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | EXPERTS),
    "qwen3_moe": ("qwen3_moe", EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA | EXPERTS),
}
SHIFTED = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")


def as_mlx(model):
    """Its tensors, with the names, shapes and values that mlx-lm 0.32 gives them."""
    kind, tensors = model.config.model_type, {}
    stacked = "experts.switch_glu" if kind == "gemma4_text" else "switch_mlp"
    dense_granite = kind == "granitemoehybrid" and not model.config.num_local_experts
    for name, tensor in model.state_dict().items():
        name = name.replace("model.language_model.", "language_model.model.")
        if "visual" in name or (name == "lm_head.weight" and model.config.tie_word_embeddings):
            continue
        if kind == "gpt2":
            name = name.replace("transformer.", "model.")
            tensor = tensor.T if ".c_" in name and tensor.dim() == 2 else tensor
        if kind == "mixtral":
            name = name.replace(".mlp.", ".block_sparse_moe.")
        if kind == "lfm2_moe":
            name = name.replace(".w1.", ".gate_proj.").replace(".w2.", ".down_proj.")
            name = name.replace(".w3.", ".up_proj.")
        if dense_granite:
            name = name.replace("shared_mlp.input_linear", "mlp.gate_up_proj")
            name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        name = re.sub(r"experts\.(gate_up_proj|down_proj)$", rf"{stacked}.\1.weight", name)
        if re.search(r"conv(1d)?\.weight", name):
            tensor = tensor.mT
        if kind.startswith(("qwen3_5", "qwen3_next")) and name[:-7].endswith(SHIFTED):
            tensor = tensor + 1
        if "gate_up_proj" in name:
            tensors[name.replace("gate_up", "gate")], tensor = tensor.chunk(2, -2)
            name = name.replace("gate_up", "up")
        tensors[name] = tensor
    return {name: tensor.contiguous().clone() for name, tensor in tensors.items()}


def fused(model, folder):
    save_file(as_mlx(model), save(model, folder) / "model.safetensors", {"format": "mlx"})
    edit(folder / "config.json", vision_config=...)
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_each_familys_changes_are_undone_and_transformers_own_layout_is_kept(tmp_path, name):
    family, changes = MODELS[name]
    model = tiny_model(family, **changes)
    assert model.config.model_type in STEPS
    assert_same(loaded(fused(model, tmp_path / "mlx")), model)
    assert_same(loaded(save(model, tmp_path / "plain")), model)


def test_a_multimodal_model_that_has_lost_its_vision(tmp_path):
    model = whole("qwen3_5")
    assert_same(loaded(fused(model, tmp_path)), model)


def test_16_bit_norms_are_not_rounded_again(tmp_path):
    model = tiny_model("qwen3_5").bfloat16()
    tensors = as_mlx(model)
    tensors["model.norm.weight"][0] = 2**-10
    save_file(tensors, save(model, tmp_path) / "model.safetensors")
    assert torch.equal(loaded(tmp_path).model.norm.weight + 1, tensors["model.norm.weight"].float())


def test_another_family_is_refused_naming_mlx(tmp_path):
    model = tiny_model("falcon_h1", mamba_d_ssm=128, **MAMBA)
    with pytest.raises(InputError, match=r"conv1d\.weight.*MLX saved it"):
        loaded(fused(model, tmp_path))
