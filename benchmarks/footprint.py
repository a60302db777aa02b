"""Time and peak memory by stage, and the prediction: `python -m benchmarks.footprint MODEL`."""

import argparse

from benchmarks.building import build, plan_of
from benchmarks.quality import print_head, print_row
from edgeproof.stages.judging import verdict_on


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="xnnpack-8da8w")
    parser.add_argument("--context", type=int, nargs="+", default=[2048])
    args = parser.parse_args()
    for context in args.context:
        plan = plan_of(args.model, args.recipe, context)
        entries = build(plan, checks=True)
        usage = [entry.usage for entry in entries.values()]
        print_head(f"context {context}", *entries, "predicted")
        print_row("seconds", *(f"{each.seconds:.0f}" for each in usage), "")
        peaks = [*(each.peak_mb / 1e3 for each in usage), plan.memory_bytes / 1e9]
        print_row("GB", *(f"{peak:.1f}" for peak in peaks))
        result = verdict_on(plan, list(entries.values())).result()
        print(f"\n{result.status}, KL {result.metrics.get('kl')}. {result.reason or ''}\n")


if __name__ == "__main__":
    main()
