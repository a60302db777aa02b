"""Prefill and decode in alternating rounds: `python -m benchmarks.gguf_speed FILE...`."""

import argparse
import os
import statistics
from pathlib import Path

from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.speed import timed

PROMPT_TOKENS, NEW_TOKENS, CONTEXT = 400, 64, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    models = {file: Llama(file, CONTEXT, args.threads) for file in args.files}
    text = (Path(__file__).parent / "texts/prose.txt").read_text(encoding="utf-8")
    prompt = models[args.files[0]].encode(text, framed=True)[:PROMPT_TOKENS]
    for llama in models.values():
        timed(llama, prompt[:8], 1)
    rounds = [
        {file: timed(llama, prompt, NEW_TOKENS) for file, llama in models.items()}
        for _ in range(args.rounds)
    ]
    print("| | prefill tok/s | decode tok/s |\n|---|---|---|")
    for file in models:
        runs = ([each[file][kind] for each in rounds] for kind in ("prefill_tok_s", "decode_tok_s"))
        cells = (f"{statistics.median(run):.0f} ({min(run):.0f}–{max(run):.0f})" for run in runs)
        print(f"| {file.stem} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
