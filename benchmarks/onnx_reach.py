"""Beside the onnxruntime-genai builder: python -m benchmarks.onnx_reach MODEL --work DIR"""

import argparse
from pathlib import Path
from typing import Any

import torch

from benchmarks.building import build, plan_of
from benchmarks.onnx_peer import VARIANTS, genai_builder
from benchmarks.onnx_speed import TEXT, Figures, native, show, wasm
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import mean_kl, summary
from edgeproof.checks.evaluation import score_texts
from edgeproof.formats.onnx.running.runner import OnnxRunner

SCORED, SPLIT = 896, 512


@torch.no_grad()
def quality(file: Path, model: Any, tokens: list[int]) -> Figures:
    scores = score_texts(OnnxRunner(file, len(tokens)), model, [tokens])
    return {
        "MB": sum(path.stat().st_size for path in file.parent.glob(f"{file.name}*")) / 1e6,
        f"KL before {SPLIT}": mean_kl(scores[:SPLIT]),
        f"KL after {SPLIT}": mean_kl(scores[SPLIT:]),
        "top-1": summary(scores)["top1"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="keeps the peer and its export")
    parser.add_argument("--recipes", nargs="+", default=["onnx-q4"])
    parser.add_argument("--peer", choices=VARIANTS, default="k_quant_mixed")
    parser.add_argument("--prompt", type=int, default=700, help="tokens given to the browser")
    args = parser.parse_args()

    files: dict[str, Path] = {}
    peaks: dict[str, float] = {}
    for recipe in args.recipes:
        entries = build(plan := plan_of(args.model, recipe), checks=False)
        files[recipe] = next(entries["lower"].folder.glob("onnx/*.onnx"))
        peaks[recipe] = max(entry.usage.peak_mb for entry in entries.values())
    source, peer = plan.checkpoint, f"builder {args.peer}"
    args.work.mkdir(parents=True, exist_ok=True)
    config = entries["export"].folder / "source/config.json"
    files[peer], timing = genai_builder(
        source.folder, config, Path(source.name).name, args.peer, args.work
    )
    peaks[peer] = timing.peak_mb

    model, tokens = load_model(source), Tokenizer(source.folder).plain(TEXT)[:SCORED]
    for (name, file), speeds in zip(files.items(), native(list(files.values())), strict=True):
        conversion: Figures = {"peak GB to convert": peaks[name] / 1e3}
        show(name, quality(file, model, tokens) | conversion | speeds | wasm(file, args.prompt))


if __name__ == "__main__":
    main()
