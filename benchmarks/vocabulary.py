"""What a trimmed vocabulary costs, as the loss for each byte of one text, whatever its tokens.

    python -m benchmarks.vocabulary TEXT WHOLE TRIMMED...

Each is an artifact, which runs in its own runtime, or a checkpoint, which runs in fp32. Add
`--vocabulary N` to trim the first checkpoint here.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.quality import print_head, print_row
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.source import resolve
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.checks.original import TransformersRunner
from edgeproof.checks.runner import Runner
from edgeproof.checks.scoring import everywhere
from edgeproof.config import document
from edgeproof.config.pipeline import DEFAULT_CONTEXT, Pipeline
from edgeproof.formats.loaded import open_artifact
from edgeproof.formats.locate import locate
from edgeproof.records.manifest import MANIFEST
from edgeproof.stages.execute import run_stage
from edgeproof.stages.plan import plan_job
from edgeproof.workspace import Workspace

CHARACTERS = 1000
"""Of each line."""


def passages(path: Path, count: int) -> list[str]:
    """The starts of evenly spaced lines."""
    lines = [line.strip() for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
    chosen = lines[:: max(1, len(lines) // count)][:count]
    return [s if len(s) <= CHARACTERS else s[:CHARACTERS].rsplit(" ", 1)[0] for s in chosen]


def opened(name: str) -> tuple[Runner, Tokenizer, str]:
    if (Path(name) / MANIFEST).exists():
        traits, file = locate(Path(name))
        return *open_artifact(file), f"{traits.model_bytes(file) / 1e6:.1f}"
    checkpoint = resolve(name, Workspace.open())
    model = load_model(checkpoint, generating=True)
    return TransformersRunner(model, DEFAULT_CONTEXT, []), Tokenizer(checkpoint.folder), ""


def trimmed(model: str, size: int, languages: str) -> str:
    recipe = {"base": "pt2", "vocabulary": size, "languages": languages}
    (job,) = document.validate(Pipeline, {"models": model, "recipes": recipe}).jobs()
    workspace = Workspace.open()
    plan = plan_job(job, resolve(model, workspace), workspace)
    return str(run_stage("trim", plan, workspace).folder)


def losses(runner: Runner, tokenizer: Tokenizer, texts: list[str]) -> Iterator[float]:
    """In nats. A line end comes first where there is no BOS, so that every byte is predicted."""
    for text in texts:
        lead = tokenizer.prefix or tokenizer.encode("\n")
        tokens = lead + tokenizer.encode(text)
        steps = everywhere(runner, tokens[:-1])
        yield -sum(
            float(logits.log_softmax(-1)[tokens[at + 1]])
            for at, logits in steps
            if at >= len(lead) - 1
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--vocabulary", type=int, nargs="+", default=[])
    parser.add_argument("--languages", nargs="+", default=["en"])
    parser.add_argument("--lines", type=int, default=50)
    given = parser.parse_args()
    texts, models = passages(given.text, given.lines), {name: name for name in given.models}
    for size in given.vocabulary:
        for languages in given.languages:
            models[f"{size}, {languages}"] = trimmed(given.models[0], size, languages)
    size, whole = sum(len(text.encode()) for text in texts), None
    print(f"{len(texts)} passages, {size} bytes")
    print_head("model", "MB", "tokens", "bits a byte", "over the first's")
    for label, name in models.items():
        runner, tokenizer, megabytes = opened(name)
        loss = np.array(list(losses(runner, tokenizer, texts)))
        whole = loss if whole is None else whole
        ratio = loss.sum() / whole.sum()
        error = (loss - ratio * whole).std() * math.sqrt(len(loss)) / whole.sum()
        tokens = sum(len(tokenizer.encode(text)) for text in texts)
        bits = loss.sum() / size / math.log(2)
        print_row(label, megabytes, tokens, f"{bits:.4f}", f"{ratio:.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
