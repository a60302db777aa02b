"""Time and peak memory by stage, and the prediction: `python -m benchmarks.footprint MODEL`.

`--shape 1b` or `--shape 4b` first fills the folder MODEL with random weights of that Gemma 3.
"""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

from benchmarks.building import build, plan_of
from benchmarks.quality import print_head, print_row

SHAPES = {
    "1b": (1152, 6912, 26, 4, 1, 512),
    "4b": (2560, 10240, 34, 8, 4, 1024),
}
KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "sliding_window",
)


def write_random(folder: Path, shape: str, tokenizer: Path) -> None:
    config = Gemma3TextConfig(
        vocab_size=262_144, dtype="bfloat16", **dict(zip(KEYS, SHAPES[shape], strict=True))
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {
            name: weight.shape for name, weight in Gemma3ForCausalLM(config).named_parameters()
        }
    noise = (0.02 * torch.randn(2**24 + 43)).bfloat16()
    tensors = {
        name: noise.roll(index * 1009)
        .repeat(size.numel() // len(noise) + 1)[: size.numel()]
        .view(size)
        .clone()
        for index, (name, size) in enumerate(shapes.items())
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="xnnpack-8da8w")
    parser.add_argument("--context", type=int, nargs="+", default=[2048])
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--tokenizer", type=Path, help="a Gemma 3 folder, for --shape")
    parser.add_argument("--no-checks", action="store_true")
    args = parser.parse_args()
    if args.shape and not Path(args.model).exists():
        write_random(Path(args.model), args.shape, args.tokenizer)
    for context in args.context:
        plan = plan_of(args.model, args.recipe, context)
        entries = build(plan, checks=not args.no_checks)
        print_head(f"context {context}", *entries, "predicted")
        print_row("seconds", *(f"{entry.usage.seconds:.0f}" for entry in entries.values()), "")
        print_row(
            "GB",
            *(f"{e.usage.peak_mb / 1e3:.1f}" for e in entries.values()),
            f"{plan.memory_bytes / 1e9:.1f}",
        )


if __name__ == "__main__":
    main()
