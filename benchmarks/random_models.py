"""Checkpoints in the published shapes of models whose weights are not at hand."""

import json
import random
import struct
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from edgeproof.checkpoint.files import write_json

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SHAPES: dict[str, dict[str, Any]] = {
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "layer_types": [FULL if at in (2, 5, 8, 10, 12, 14) else "conv" for at in range(16)],
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "layer_types": 6 * [LINEAR, LINEAR, LINEAR, FULL],
    },
    "gemma4-e2b": {
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 20,
        "sliding_window": 512,
        "final_logit_softcapping": 30.0,
        "layer_types": 7 * [SLIDING, SLIDING, SLIDING, SLIDING, FULL],
    },
}
END = "<end>"
NOISE = 2**22 + 15
"""A prime, so that rows differ. Drawing every weight afresh would take minutes."""


def write_random(shape: str, folder: Path) -> None:
    sizes = SHAPES[shape]
    config = AutoConfig.for_model(
        **sizes,
        num_hidden_layers=len(sizes["layer_types"]),
        tie_word_embeddings=True,
        dtype="bfloat16",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    )
    config.save_pretrained(folder)
    _write_tokenizer(config.vocab_size, folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    del tensors["lm_head.weight"]
    _write_weights(tensors, folder / "model.safetensors")


def _write_weights(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """A piece at a time. Each tensor starts elsewhere in the noise: equal ones would be shared."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        span = [end, end := end + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = 0.02 * torch.randn(NOISE, generator=torch.Generator().manual_seed(0))
    matrices, gains = ((noise + mean).bfloat16().view(torch.int16).numpy() for mean in (0, 1))
    starts = random.Random(0).sample(range(NOISE), len(tensors))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor, start in zip(tensors.values(), starts, strict=True):
            left, source = tensor.numel(), gains if tensor.dim() == 1 else matrices
            while left:
                file.write(piece := source[start:][:left].data)
                left, start = left - len(piece), 0


def _write_tokenizer(size: int, folder: Path) -> None:
    """A token for each byte, and made-up ones to fill the vocabulary."""
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), "qz"]
    tokens += [f"t{number}" for number in range(size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("q", "z")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "bos_token": END}
    write_json(folder / "tokenizer_config.json", settings)
