"""Give config.json a `model_type` that Transformers.js loads as one file with our state."""

from typing import Any

from edgeproof.formats.onnx.writing.state import layers
from edgeproof.graph import nodes as n

LOADED = frozenset(
    """
    afmoe apertus arcee bloom codegen cohere cohere2 ernie4_5 gemma gemma2 gemma3_text glm gpt2
    gpt_neo gpt_neox gptj granite helium hunyuan_v1_dense lfm2 llama llama4_text ministral
    ministral3 mistral modernbert-decoder mpt nanochat olmo olmo2 olmo3 opt phi phi3 qwen2 qwen3
    qwen3_next smollm3 stablelm starcoder2 vaultgemma
    """.split()  # noqa: SIM905
)
"""It has no class for some others. For the rest it wants a multimodal model's several files, or
cannot go on from the cache of an earlier turn."""
KEPT = ("vocab_size", "max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")


def loadable(config: dict[str, Any], graph: n.Graph) -> dict[str, Any]:
    """A type tells it only the names of the state, so another with the same names will serve."""
    if config["model_type"] in LOADED:
        return config
    kinds = {
        layer: "full_attention" if isinstance(node, n.Attention) else "linear_attention"
        for node, layer in layers(graph).items()
    }
    hybrid = "linear_attention" in kinds.values()
    return {key: config[key] for key in KEPT if key in config} | {
        "model_type": "qwen3_next" if hybrid else "llama",
        "architectures": ["Qwen3NextForCausalLM" if hybrid else "LlamaForCausalLM"],
        "num_hidden_layers": len(kinds),
        "layer_types": list(kinds.values()),
        "source_config": config,
    }
