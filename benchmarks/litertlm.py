"""edgeproof beside litert-torch: `python -m benchmarks.litertlm MODEL --work DIR`.

With `--task`, it prints the peer's score on those rows instead. `edgeproof convert` gives ours.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from benchmarks.building import build, plan_of
from benchmarks.executorch import CONTEXT, NEW_TOKENS, PROMPT_TOKENS, Runs, cost_of, time_once
from benchmarks.peers import litert_torch
from benchmarks.quality import KINDS, figures, print_head, print_row, spread
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.sidecars import write_tokenizer
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.answering import answer
from edgeproof.checks.scorer import Scorer
from edgeproof.config.rows import RowFile
from edgeproof.data.questions import questions
from edgeproof.formats.litertlm.running.runner import EngineRunner
from edgeproof.formats.litertlm.running.speed import measure
from edgeproof.formats.locate import locate

OURS = "litertlm-q4"
PEER = "litert-torch, int4 in blocks of 32"
PEER_RECIPE = "dynamic_wi4b32_afp32"


def whole(checkpoint: Checkpoint, work: Path) -> Path:
    """A folder that the peer can read. It takes no adapter, so one is merged first."""
    if not checkpoint.base:
        return checkpoint.folder
    folder = work / f"merged-{checkpoint.key[:8]}"
    if not folder.exists():
        load_model(checkpoint).save_pretrained(folder)
        write_tokenizer(checkpoint, folder)
    return folder


def time_in_turn(files: dict[str, Path], tokenizer: Tokenizer, rounds: int) -> dict[str, Runs]:
    runs: dict[str, Runs] = {name: defaultdict(list) for name in files}
    for _ in range(rounds):
        for name, file in files.items():
            if file.suffix == ".pte":
                time_once(file, tokenizer, runs[name])
                continue
            found = measure(file, CONTEXT, PROMPT_TOKENS, NEW_TOKENS)
            runs[name]["prefill"].append(found["prefill_tok_s"])
            runs[name]["decode"].append(found["decode_tok_s"])
            runs[name]["ram"].append(found["ram_mb"])
    return runs


def print_score(file: Path, tokenizer: Tokenizer, task: Path) -> None:
    """With training's prompts and stop tokens, so that only the file's weights can lose a row."""
    runner = EngineRunner(file, CONTEXT)
    runner.stop_ids = tokenizer.stop_ids
    asked = list(questions(RowFile(task), tokenizer, runner.context))
    answers = answer(runner, tokenizer, asked)
    print(f"{PEER}: {fmean(Scorer(None).scores(answers.rows)):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="keeps the peer and its files")
    parser.add_argument("--also", nargs="*", default=[], help="further recipes of ours")
    parser.add_argument("--task", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    plans = {recipe: plan_of(args.model, recipe) for recipe in (OURS, *args.also)}
    source = whole(plans[OURS].checkpoint, args.work)
    peer, timing = litert_torch(source, PEER_RECIPE, CONTEXT, args.work)
    if args.task:
        print_score(peer, Tokenizer(source), args.task)
        return

    files = {PEER: peer}
    costs = {PEER: f"{timing.seconds:.0f} s, {timing.peak_mb / 1e3:.1f} GB"}
    for name, plan in plans.items():
        entries = build(plan, checks=False)
        files[name] = locate(entries["lower"].folder)[1]
        costs[name] = cost_of(entries)
    runs = time_in_turn(files, Tokenizer(source), args.rounds)
    speeds = ("prefill", "decode")
    print_head("", "MB", "KL", "top-1", *speeds, "RAM MB", "conversion")
    for name, file in files.items():
        prose = figures(file, args.model, {"prose": KINDS["prose"]})["prose"]
        own = runs[name]
        print_row(
            name,
            f"{file.stat().st_size / 1e6:.1f}",
            f"{prose['kl']:.3f}",
            f"{prose['top1']:.0%}",
            *(f"{spread(own[k])}, {median(own[k]) / median(runs[PEER][k]):.2f}×" for k in speeds),
            f"{median(own['ram']):.0f}",
            costs[name],
        )


if __name__ == "__main__":
    main()
