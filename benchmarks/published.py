"""Published shapes, converted and timed: `python -m benchmarks.published SHAPE... --work DIR`.

The weights are random, so they are rotated and plainly rounded, with no calibration and no gates.
"""

import argparse
from pathlib import Path

import psutil

from benchmarks.building import build, plan_of
from benchmarks.peers import Timing
from benchmarks.quality import print_head, print_row, spread
from benchmarks.random_models import SHAPES, write_random
from edgeproof.formats.executorch.stock import run_stock
from edgeproof.records.base import fingerprint

PROMPT, NEW_TOKENS = "the sea " * 16, 32
"""A token for each of its 128 bytes."""


def convert(checkpoint: Path, group_size: str) -> tuple[Path, Timing]:
    """Every layer has 4 bits. A cached file reports the run that made it."""
    plan = plan_of(
        str(checkpoint), {"base": "xnnpack-8da4w", "methods": ["rotate"], "group_size": group_size}
    )
    keys = {stage: fingerprint(key, "uncalibrated") for stage, key in plan.stage_keys.items()}
    del keys["calibrate"]
    before, entries = _cpu_seconds(), build(plan.but(stage_keys=keys), checks=False)
    seconds, peak = _cpu_seconds() - before, max(e.usage.peak_mb for e in entries.values())
    if not (record := checkpoint.with_name(f"{keys['lower']}.json")).exists():
        waited = sum(entry.usage.seconds for entry in entries.values())
        Timing(seconds=waited, cpu_seconds=seconds, peak_mb=peak).write(record)
    return entries["lower"].folder / "model.pte", Timing.read(record)


def _cpu_seconds() -> float:
    """Of this process, and of the stages' own, which a server forks."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return float(sum(sum(process.cpu_times()[:4]) for process in processes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--work", type=Path, required=True, help="keeps the weights")
    parser.add_argument("--group-size", default="32")
    args = parser.parse_args()
    print_head("", "MB", "CPU s", "peak GB", "prefill tok/s", "decode tok/s", "RAM MB")
    for shape in args.shapes:
        if not ((checkpoint := args.work.absolute() / shape) / "model.safetensors").exists():
            write_random(shape, checkpoint)
        file, timing = convert(checkpoint, args.group_size)
        session = run_stock(file, checkpoint / "tokenizer.json", [(PROMPT, NEW_TOKENS)] * 3)
        if errors := {reply.error for reply in session.replies} - {None}:
            raise SystemExit(f"{shape}: {errors}")
        print_row(
            shape,
            f"{file.stat().st_size / 1e6:.0f}",
            f"{timing.cpu_seconds:.0f}",
            f"{timing.peak_mb / 1e3:.1f}",
            spread([reply.prefill_tok_s for reply in session.replies]),
            spread([reply.decode_tok_s for reply in session.replies], 1),
            f"{session.ram_mb:.0f}",
        )


if __name__ == "__main__":
    main()
