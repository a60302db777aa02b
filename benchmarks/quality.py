"""Score an artifact, in its runtime, on text that is in neither calibration nor the probes."""

import statistics
from pathlib import Path

import torch

from edgeproof import formats
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.source import resolve
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.divergence import summary
from edgeproof.checks.evaluation import score_texts
from edgeproof.config.rows import RowFile
from edgeproof.data.windows import evaluation_windows
from edgeproof.formats.locate import locate
from edgeproof.workspace import Workspace

TEXTS = Path(__file__).parent / "texts"
KINDS = {name: TEXTS / f"{name}.txt" for name in ("prose", "languages", "code")}
WINDOW = 500
"""Short enough for every peer to take."""


@torch.no_grad()
def figures(artifact: Path, model: str, texts: dict[str, Path]) -> dict[str, dict[str, float]]:
    """The summary for each text. Every window starts with BOS where the model needs it."""
    checkpoint = resolve(model, Workspace.open())
    original, tokenizer = load_model(checkpoint), Tokenizer(checkpoint.folder)
    traits, file = locate(artifact)
    runner = formats.get(traits.name).load(file, 2048)
    return {
        kind: summary(
            score_texts(
                runner,
                original,
                evaluation_windows(RowFile(path), tokenizer, 10**6, WINDOW),
            )
        )
        for kind, path in texts.items()
    }


def spread(values: list[float], digits: int = 0) -> str:
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({low}–{high})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
