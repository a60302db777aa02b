"""Quality by method: `python -m benchmarks.quantization MODEL --recipe xnnpack-8da4w`."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.building import build, plan_of
from benchmarks.peers import auto_round, llm_compressor
from benchmarks.quality import KINDS, figures, print_head, print_row
from edgeproof import formats
from edgeproof.config.recipe import built_in

PLAIN = ("rounding", "awq", "search+gptq", "search+awq+gptq")
"""These keep every layer at 4 bits."""
PEERS = {"llm-compressor": llm_compressor, "auto-round": auto_round}


def recipe_of(base: str, label: str) -> dict[str, Any]:
    if label in PLAIN:
        methods = [] if label == "rounding" else label.split("+")
        return {"base": base, "methods": methods, "bits_per_weight": 4.5}
    usual = built_in()[base].get("methods", [])
    changes: dict[str, dict[str, Any]] = {
        "default": {},
        "4-bit": {"bits_per_weight": 4.5},
        "groups": {"group_size": 32},
        "rows": {"group_size": "row"},
        "unrotated": {"methods": [method for method in usual if method != "rotate"]},
    }
    return {"base": base, **changes[label]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="xnnpack-8da4w")
    labels = (*PLAIN, "default", "4-bit", "groups", "rows", "unrotated")
    parser.add_argument("--methods", nargs="*", choices=labels, default=[*PLAIN, "default"])
    parser.add_argument("--text", type=Path, help="another text to score on")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--work", type=Path, default=Path("work"), help="keeps the peers")
    args = parser.parse_args()
    texts = KINDS | ({args.text.stem: args.text} if args.text else {})
    kinds = [kind for kind in texts if kind != "prose"]

    def report(label: str, folder: Path, name: str, seconds: float) -> None:
        found = figures(folder, args.model, texts)
        prose, size = found["prose"], formats.FORMATS[name].model_bytes(folder) / 1e6
        others = (f"{found[kind]['kl']:.3f}" for kind in kinds)
        kl = f"{prose['kl']:.3f} ± {prose['kl_error']:.3f}"
        print_row(label, f"{size:.0f}", kl, f"{prose['top1']:.0%}", *others, f"{seconds:.0f} s")

    print_head("method", "MB", "KL, prose", "top-1", *kinds, "calibrate and quantise")
    for label in args.methods:
        plan = plan_of(args.model, recipe_of(args.recipe, label))
        entries = build(plan, checks=False)
        seconds = sum(entries[stage].usage.seconds for stage in ("calibrate", "quantize"))
        report(label, entries["lower"].folder, plan.job.recipe.format, seconds)
    for peer in args.peers:
        rows = entries["calibrate"].folder / "rows.safetensors"
        folder, timing = PEERS[peer](plan.checkpoint.folder, rows, args.work / plan.job.name)
        report(peer, folder, "awq", timing.seconds)


if __name__ == "__main__":
    main()
