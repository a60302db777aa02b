"""Quality by method: `python -m benchmarks.quantization MODEL --recipe xnnpack-8da4w`."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.building import build, plan_of
from benchmarks.peers import llm_compressor
from benchmarks.quality import KINDS, figures, print_head, print_row
from edgeproof import formats

ALL_4_BITS = {"bits_per_weight": 4.5}
METHODS: dict[str, dict[str, Any]] = {
    "rounding": {"methods": [], **ALL_4_BITS},
    "search": {"methods": ["search"], **ALL_4_BITS},
    "awq": {"methods": ["awq"], **ALL_4_BITS},
    "search+gptq": {"methods": ["search", "gptq"], **ALL_4_BITS},
    "search+awq+gptq": ALL_4_BITS,
    "default": {},
    "tune": {"methods": ["search", "awq", "gptq", "tune"]},
    "rotate": {"methods": ["search", "awq", "rotate", "gptq"]},
    "rotate+tune": {"methods": ["search", "awq", "rotate", "gptq", "tune"]},
}
ANY_FORMAT = [label for label in METHODS if "rotate" not in label]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="xnnpack-8da4w")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=ANY_FORMAT)
    parser.add_argument("--text", type=Path, help="other prose to score on")
    parser.add_argument(
        "--peer", type=Path, metavar="WORK", help="add llm-compressor's AWQ, built in this folder"
    )
    args = parser.parse_args()
    texts = KINDS | ({"prose": args.text} if args.text else {})

    def report(label: str, folder: Path, name: str, seconds: float) -> None:
        found = figures(folder, args.model, texts)
        prose, size = found["prose"], formats.FORMATS[name].model_bytes(folder) / 1e6
        others = (f"{found[kind]['kl']:.3f}" for kind in ("languages", "code"))
        kl = f"{prose['kl']:.3f} ± {prose['kl_error']:.3f}"
        print_row(label, f"{size:.0f}", kl, f"{prose['top1']:.0%}", *others, f"{seconds:.0f} s")

    print_head(
        "method", "MB", "KL, prose", "top-1", "KL, languages", "KL, code", "calibrate and quantise"
    )
    for label in args.methods:
        plan = plan_of(args.model, {"base": args.recipe, **METHODS[label]})
        entries = build(plan, checks=False)
        seconds = sum(entries[stage].usage.seconds for stage in ("calibrate", "quantize"))
        report(label, entries["lower"].folder, plan.job.recipe.format, seconds)
    if args.peer:
        rows = entries["calibrate"].folder / "rows.safetensors"
        folder, timing = llm_compressor(plan.checkpoint.folder, rows, args.peer / plan.job.name)
        report("llm-compressor AWQ", folder, "awq", timing.seconds)


if __name__ == "__main__":
    main()
