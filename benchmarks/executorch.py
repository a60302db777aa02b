"""edgeproof beside optimum-executorch: `python -m benchmarks.executorch CHECKPOINT --work DIR`."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.building import build, plan_of
from benchmarks.peers import optimum_executorch
from benchmarks.quality import KINDS, figures, print_head, print_row, spread
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.formats.executorch.running.stock_runner import run_stock
from edgeproof.formats.gguf.speed import measure
from edgeproof.workspace import Entry

PROMPT_TOKENS, NEW_TOKENS, CONTEXT = 400, 64, 2048
EIGHT, FOUR, PEER = "xnnpack-8da8w", "xnnpack-8da4w", "optimum-executorch"
Runs = dict[str, list[float]]


def read_bandwidth() -> float:
    """Bytes a second, from summing an array that no cache holds."""
    array, times = torch.ones(2**27), []
    for _ in range(10):
        started = time.perf_counter()
        array.sum()
        times.append(time.perf_counter() - started)
    return array.nbytes / min(times)


def cost_of(entries: dict[str, Entry]) -> str:
    seconds = {stage: entry.usage.seconds for stage, entry in entries.items()}
    peak = max(entry.usage.peak_mb for entry in entries.values())
    lowering = seconds["export"] + seconds["lower"]
    return f"{sum(seconds.values()):.0f} s ({lowering:.0f} s lowering), {peak / 1e3:.1f} GB"


def time_once(file: Path, tokenizer: Tokenizer, runs: Runs) -> None:
    prompt = tokenizer.plain(KINDS["prose"].read_text(encoding="utf-8"))[:PROMPT_TOKENS]
    if file.suffix == ".gguf":
        found = measure(file, CONTEXT, torch.get_num_threads(), prompt, NEW_TOKENS)
        runs["prefill"].append(found["prefill_tok_s"])
        runs["decode"].append(found["decode_tok_s"])
        runs["ram"].append(found["ram_mb"])
        return
    text = tokenizer.decode(prompt, special=True)
    session = run_stock(file, tokenizer.path, [(text, NEW_TOKENS)] * 2)
    runs["prefill"] += [reply.prefill_tok_s for reply in session.replies]
    runs["decode"] += [reply.decode_tok_s for reply in session.replies]
    runs["load"].append(session.load_seconds)
    runs["ram"].append(session.ram_mb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="keeps the peer and its export")
    parser.add_argument("--rows", action="store_true", help="add 4 bits with one scale a row")
    parser.add_argument("--vocabulary", type=int, help="add 4 bits with this many tokens")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="of the same model")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    trimmed = f"{FOUR}, {args.vocabulary} tokens"
    recipes: dict[str, Any] = {EIGHT: EIGHT, FOUR: FOUR}
    if args.rows:
        recipes[f"{FOUR}, rows"] = {"base": FOUR, "group_size": "row"}
    if args.vocabulary:
        recipes[trimmed] = {"base": FOUR, "vocabulary": args.vocabulary}
    files, costs = {}, {}
    for name, recipe in recipes.items():
        entries = build(plan_of(args.model, recipe), checks=False)
        files[name], costs[name] = entries["lower"].folder / "model.pte", cost_of(entries)
    source = plan_of(args.model, EIGHT).checkpoint.folder
    files[PEER], timing = optimum_executorch(source, args.work)
    costs[PEER] = f"{timing.seconds:.0f} s, {timing.peak_mb / 1e3:.1f} GB"
    files |= {f"llama.cpp, {file.stem}": file for file in args.gguf}

    tokenizers = {n: Tokenizer(files[n].parent if n == trimmed else source) for n in files}
    runs: dict[str, Runs] = {name: defaultdict(list) for name in files}
    bandwidths = []
    for _ in range(args.rounds):
        bandwidths.append(read_bandwidth())
        for name, file in files.items():
            time_once(file, tokenizers[name], runs[name])

    speeds = ("prefill", "decode")
    print_head("", "MB", "KL", "top-1", *speeds, "load s", "RAM MB", "conversion")
    for name, file in files.items():
        quality, own = ["", ""], runs[name]
        if name != trimmed:  # Its tokens differ. `benchmarks.vocabulary` has its loss.
            prose = figures(file, args.model, {"prose": KINDS["prose"]})["prose"]
            quality = [f"{prose['kl']:.3f}", f"{prose['top1']:.0%}"]
        print_row(
            name,
            f"{file.stat().st_size / 1e6:.0f}",
            *quality,
            *(f"{spread(own[k])}, {median(own[k]) / median(runs[PEER][k]):.2f}×" for k in speeds),
            f"{median(own['load']):.1f}" if own["load"] else "",
            f"{median(own['ram']):.0f}",
            costs.get(name, ""),
        )
    limit = median(bandwidths) / files[EIGHT].stat().st_size
    print(
        f"\nMemory is read at {median(bandwidths) / 1e9:.0f} GB/s, which limits {EIGHT} to "
        f"{limit:.0f} tok/s. It reaches {median(runs[EIGHT]['decode']) / limit:.0%} of that."
    )


if __name__ == "__main__":
    main()
