"""edgeproof beside optimum-executorch: `python -m benchmarks.executorch CHECKPOINT --work DIR`."""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.building import build, plan_of
from benchmarks.peers import optimum_executorch
from benchmarks.quality import KINDS, figures, print_head, print_row, spread
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.formats.executorch.stock import run_stock

PROMPT_TOKENS, NEW_TOKENS = 400, 64
RECIPES = ("xnnpack-8da8w", "xnnpack-8da4w")


def read_bandwidth() -> float:
    """Bytes a second, from summing an array that no cache holds."""
    array, times = torch.ones(2**27), []
    for _ in range(10):
        started = time.perf_counter()
        array.sum()
        times.append(time.perf_counter() - started)
    return array.nbytes / min(times)


def llama_cpp(gguf: Path) -> tuple[float, float]:
    """Prefill and decode tok/s from `llama-bench`, decoding at the same depth as the others."""

    def speed(*options: object) -> float:
        command = [
            "llama-bench",
            "-m",
            gguf,
            "-t",
            torch.get_num_threads(),
            "-r",
            1,
            "-o",
            "json",
            *options,
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return float(json.loads(done.stdout)[0]["avg_ts"])

    return speed("-p", PROMPT_TOKENS, "-n", 0), speed(
        "-p", 0, "-n", NEW_TOKENS, "-d", PROMPT_TOKENS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="keeps the peer and its export")
    parser.add_argument(
        "--gguf", type=Path, nargs="*", default=[], help="the same model, for llama-bench on PATH"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    files, conversions = {}, {}
    for recipe in RECIPES:
        entries = build(plan := plan_of(args.model, recipe), checks=False)
        files[recipe] = entries["lower"].folder / "model.pte"
        seconds = {stage: entry.usage.seconds for stage, entry in entries.items()}
        peak = max(entry.usage.peak_mb for entry in entries.values())
        lowering = seconds["export"] + seconds["lower"]
        conversions[recipe] = (
            f"{sum(seconds.values()):.0f} s ({lowering:.0f} s lowering), {peak / 1e3:.1f} GB"
        )
    files["optimum-executorch"], timing = optimum_executorch(plan.checkpoint.folder, args.work)
    conversions["optimum-executorch"] = (
        f"{timing.seconds:.0f} s ({timing.cpu_seconds:.0f} s CPU), {timing.peak_mb / 1e3:.1f} GB"
    )

    tokenizer = Tokenizer(plan.checkpoint.folder)
    prompt = tokenizer.decode(
        tokenizer.plain(KINDS["prose"].read_text())[:PROMPT_TOKENS], special=True
    )
    runs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(args.rounds):
        for name, file in files.items():
            session = run_stock(file, tokenizer.path, [(prompt, NEW_TOKENS)] * 2)
            runs[name]["prefill"] += [reply.prefill_tok_s for reply in session.replies]
            runs[name]["decode"] += [reply.decode_tok_s for reply in session.replies]
            runs[name]["load"].append(session.load_seconds)
            runs[name]["memory"].append(session.ram_mb)
        for gguf in args.gguf:
            for kind, speed in zip(("prefill", "decode"), llama_cpp(gguf), strict=True):
                runs[gguf.name][kind].append(speed)

    def speeds(name: str) -> list[str]:
        medians = {
            kind: statistics.median(runs[name][kind])
            / statistics.median(runs["optimum-executorch"][kind])
            for kind in ("prefill", "decode")
        }
        return [f"{spread(runs[name][kind])}, {ratio:.2f}×" for kind, ratio in medians.items()]

    print_head(
        "",
        "MB",
        "prefill tok/s",
        "decode tok/s",
        "load s",
        "memory MB",
        "KL",
        "top-1",
        "conversion",
    )
    for name, file in files.items():
        prose = figures(file, args.model, {"prose": KINDS["prose"]})["prose"]
        costs = spread(runs[name]["load"], 1), spread(runs[name]["memory"])
        quality = f"{prose['kl']:.3f}", f"{prose['top1']:.0%}"
        print_row(
            name,
            f"{file.stat().st_size / 1e6:.0f}",
            *speeds(name),
            *costs,
            *quality,
            conversions[name],
        )
    for gguf in args.gguf:
        print_row(
            f"llama.cpp, {gguf.stem}",
            f"{gguf.stat().st_size / 1e6:.0f}",
            *speeds(gguf.name),
            *[""] * 5,
        )
    bandwidth, size = read_bandwidth(), files[RECIPES[0]].stat().st_size
    print(
        f"\nMemory is read at {bandwidth / 1e9:.0f} GB/s, "
        f"which limits {RECIPES[0]} to {bandwidth / size:.0f} tok/s."
    )


if __name__ == "__main__":
    main()
