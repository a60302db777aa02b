"""Random weights in a real Gemma 3's shape: `python -m benchmarks.random_gemma 1b GEMMA FOLDER`."""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "sliding_window",
)
SHAPES = {
    "1b": (1152, 6912, 26, 4, 1, 512),
    "4b": (2560, 10240, 34, 8, 4, 1024),
}


def write_random(shape: str, tokenizer: Path, folder: Path) -> None:
    sizes = dict(zip(KEYS, SHAPES[shape], strict=True))
    config = Gemma3TextConfig(vocab_size=262_144, dtype="bfloat16", **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = Gemma3ForCausalLM(config)
    torch.manual_seed(0)
    tensors = {
        name: torch.empty(weight.shape).uniform_(-0.03, 0.03).bfloat16()
        for name, weight in model.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer_config.json", "tokenizer.json"):
        shutil.copyfile(tokenizer / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer", type=Path, help="the folder of any Gemma 3")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_random(args.shape, args.tokenizer, args.folder)


if __name__ == "__main__":
    main()
