"""Configs in the keys that their makers published, and as transformers saves them again."""

import json

import pytest

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.formats.gguf.runner import GgufRunner
from tests.formats.gguf.files import CONTEXT, exported, written
from tests.jobs import largest_kl, random_tokens
from tests.models import WINDOW, save, tiny_model

GRANITE = {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 128,
    "attention_multiplier": 0.2,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PUBLISHED = {
    "granitemoehybrid": (GRANITE, {"layer_types": ["attention"] * 2, "rope_theta": 300}),
    "llama": ({}, {"rope_theta": 500.0, "rope_scaling": LLAMA_3}),
    "qwen2": ({}, {"rope_theta": 700.0, "sliding_window": WINDOW, "use_sliding_window": False}),
    "gemma3": (
        {"query_pre_attn_scalar": 16},
        {
            "rope_theta": 900.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 2,
        },
    ),
    "lfm2": ({}, {"rope_theta": 400.0, "full_attn_idxs": [1], "block_ff_dim": 128}),
    "gpt_neox": ({}, {"rotary_pct": 0.5, "rotary_emb_base": 200}),
}
SINCE_TRANSFORMERS_5 = ("rope_parameters", "layer_types", "dtype", "time_step_limit")


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def assert_runs(export):
    runner = GgufRunner(written(export), CONTEXT)
    assert largest_kl(runner, export.model, random_tokens(CONTEXT), [1, 40]) < 1e-3


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_config_is_shipped_in_its_own_words_and_converts(tmp_path, family):
    built, keys = PUBLISHED[family]
    source = save(tiny_model(family, **built), tmp_path / "source")
    saved = read_json(source / "config.json")
    published = {k: v for k, v in saved.items() if k not in SINCE_TRANSFORMERS_5} | keys
    write_json(source / "config.json", published)
    export = exported(source, tmp_path / "work")
    shipped = strict(export.tokenizer.path.with_name("config.json").read_text())
    assert {key: shipped[key] for key in published} == published
    assert_runs(export)


def test_a_granite_that_transformers_has_saved_again_gets_its_makers_names_back(tmp_path):
    source = save(tiny_model("granitemoehybrid", **GRANITE), tmp_path / "source")
    assert read_json(source / "config.json")["layer_types"] == ["full_attention"] * 2
    export = exported(source, tmp_path / "work")
    shipped = strict(export.tokenizer.path.with_name("config.json").read_text())
    assert shipped["layer_types"] == ["attention"] * 2
    assert "time_step_limit" not in shipped
    assert_runs(export)
