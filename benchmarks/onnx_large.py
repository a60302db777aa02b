"""Gemma 3 1B's shape with random weights: python -m benchmarks.onnx_large GEMMA --work DIR

GEMMA is the folder of any Gemma 3, for its tokenizer. q4 runs in Chromium, and fp32, which is
twice protobuf's 2 GB limit, in onnxruntime.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.building import build, plan_of
from benchmarks.onnx_speed import TEXT, Figures, show, wasm
from benchmarks.random_gemma import write_random
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import mean_kl
from edgeproof.checks.evaluation import score_texts
from edgeproof.formats.onnx.running.runner import OnnxRunner


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gemma", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint")
    args = parser.parse_args()
    source = args.work / "gemma-3-1b-shape"
    if not (source / "tokenizer.json").exists():
        write_random("1b", args.gemma, source)
    for recipe in ("onnx-q4", "onnx-fp32"):
        entries = build(plan := plan_of(str(source), {"base": recipe, "methods": []}), checks=False)
        file = next(entries["lower"].folder.glob("onnx/*.onnx"))
        sizes = [path.stat().st_size / 1e6 for path in file.parent.iterdir()]
        figures: Figures = {"MB": sum(sizes), "files": len(sizes), "largest MB": max(sizes)}
        figures["peak GB to convert"] = max(each.usage.peak_mb for each in entries.values()) / 1e3
        if recipe == "onnx-q4":
            figures |= wasm(file, prompt=8, decoded=4)
        else:
            runner, tokens = OnnxRunner(file, plan.context), Tokenizer(source).plain(TEXT)[:8]
            figures["KL"] = mean_kl(score_texts(runner, load_model(plan.checkpoint), [tokens]))
        show(recipe, figures)


if __name__ == "__main__":
    main()
