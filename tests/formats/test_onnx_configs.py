"""Transformers.js loads the folders of models whose configs are spelt as their makers publish."""

import json
from copy import deepcopy

import pytest
import torch
import transformers

from edgeproof.checks.divergence import kl_between
from edgeproof.formats.onnx.checking import batches, runtime
from edgeproof.formats.onnx.running import javascript
from tests import models
from tests.formats.test_onnx import TOOLS
from tests.jobs import lowered, random_tokens

pytestmark = pytest.mark.in_process
TOKENS = {"vocab_size": models.VOCABULARY, "bos_token_id": models.BOS, "eos_token_id": models.EOS}
COMMON = TOKENS | {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "rope_theta": 1e5,
    "torch_dtype": "float32",
}
DENSE = COMMON | {"intermediate_size": 128, "rope_scaling": None}
OF_THE_MAKERS_OWN_FILES = {
    "dtype": "q4",
    "kv_cache_dtype": {"q4f16": "float16", "fp16": "float16"},
    "use_external_data_format": {"model.onnx": True, "model_fp16.onnx": True},
}
PUBLISHED = {
    "gpt2": TOKENS | {"n_ctx": 128, "n_positions": 128, "n_embd": 64, "n_head": 4, "n_layer": 2},
    "llama": DENSE | {"is_llama_config": True, "transformers.js_config": OF_THE_MAKERS_OWN_FILES},
    "gemma3_text": DENSE
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "cache_implementation": "hybrid",
        "rope_local_base_freq": 1e3,
        "sliding_window": 16,
        "sliding_window_pattern": 2,
    },
    "qwen2": DENSE | {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 1},
    "phi3": DENSE
    | {
        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
        "original_max_position_embeddings": 2048,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "longrope", "short_factor": [1.1] * 4, "long_factor": [2.0] * 4},
    },
    "lfm2": COMMON
    | {
        "block_auto_adjust_ff_dim": True,
        "block_ff_dim": 192,
        "block_multiple_of": 32,
        "conv_L_cache": 3,
        "full_attn_idxs": [1],
    },
    "granitemoehybrid": DENSE
    | {
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "attention_multiplier": 0.0625,
        "residual_multiplier": 0.263,
        "mamba_n_heads": 8,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
    },
}
"""Their keys, at tiny sizes. Newer families are published as transformers 5 saves them."""


@pytest.mark.parametrize("kind", PUBLISHED)
def test_it_gives_the_originals_logits_in_transformers_js(tmp_path, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **deepcopy(PUBLISHED[kind]))
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    source = models.save(models.randomise(model), tmp_path)
    named = {"model_type": kind, "architectures": [type(model).__name__]}
    (source / "config.json").write_text(json.dumps(PUBLISHED[kind] | named))

    folder = lowered(source, "onnx-fp32")
    ours = json.loads((folder / "config.json").read_text())["transformers.js_config"]
    assert ours == {"dtype": "fp32", "use_external_data_format": {"model.onnx": 1}}

    tokens = random_tokens(40)
    request = javascript.Request(batches=(batches.single(tokens),), questions=("Rain",), tokens=2)
    report = javascript.run(folder / "onnx/model.onnx", "cpu", request, TOOLS)
    last = runtime.floats(report.logits[0]).view(-1, models.VOCABULARY)[-1:]
    with torch.no_grad():
        assert kl_between(model(torch.tensor([tokens])).logits[0, -1:], last) < 1e-6
    assert report.answers[0].answer
