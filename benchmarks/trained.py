"""Convert trained models in each format's 8-bit default, and print the table of docs/models.md.

It exits with 1 unless every job passed. Name models or recipes to run a part.
"""

import argparse
import sys
from pathlib import Path

import edgeproof
from edgeproof.cli.progress import shown_progress
from edgeproof.outcome import Result

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
)
RECIPES = ("xnnpack-8da8w", "onnx-q8", "gguf-q8")
FIGURES = {"MB": ("size_mb", ".0f"), "KL": ("kl", ".2g"), "top-1": ("top1", ".1%")}


def row(result: Result) -> list[str]:
    unrun = result.metrics.get("checks_not_run")
    verdict = f"{result.status}, {unrun} not run" if unrun else result.status
    cells = [Path(result.model).name, f"`{result.recipe}`", verdict]
    for name, form in FIGURES.values():
        value = result.metrics.get(name)
        cells.append("" if value is None else format(value, form))
    return cells


def table(results: list[Result]) -> str:
    headings = ["model", "recipe", "gates", *FIGURES]
    rows = [headings, ["---"] * len(headings), *map(row, results)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def report(results: list[Result]) -> int:
    """Print the table, and on stderr why each failure failed. Returns the exit code."""
    print(table(results))
    failures = [result for result in results if result.status != "passed"]
    for result in failures:
        print(f"{result.model} {result.recipe}: {result.reason}", file=sys.stderr)
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    args = parser.parse_args()
    try:
        with shown_progress(quiet=False) as progress:
            results = edgeproof.convert(args.models, args.recipes, progress=progress)
    except edgeproof.EdgeproofError as error:
        raise SystemExit(str(error)) from None
    return report(results)


if __name__ == "__main__":
    sys.exit(main())
