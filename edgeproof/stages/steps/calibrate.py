"""The stage that makes the rows of tokens on which weights are fitted."""

from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgeproof.checkpoint.device import on_device
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.stages.records import SIDECARS, StageInput
from edgeproof.stages.steps.source import checkpoint_of, function_of_kind, load

ROWS = "rows.safetensors"


def calibrate(given: StageInput, folder: Path) -> None:
    job = given.plan.job
    recipe = job.recipe
    mixes = recipe.own_samples and bool(job.calibration_file)
    model = load(given, generating=mixes or not job.calibration_file)
    calibration_rows = function_of_kind(given)
    with TemporaryDirectory() as sidecars, on_device(model, job.device):
        tokenizer = write_sidecars(checkpoint_of(given), model, Path(sidecars) / SIDECARS)
        files = [job.calibration_file, None] if mixes else [job.calibration_file]
        tokens = (recipe.calibration_tokens or 0) // len(files)
        parts = [calibration_rows(model, tokenizer, file, tokens, recipe.seed) for file in files]
    save_file({"rows": _interleaved(parts).cpu()}, folder / ROWS)


def _interleaved(parts: list[Tensor]) -> Tensor:
    """A row of each in turn, so that the held-out rows are of both. All get the least length."""
    length = min(part.shape[1] for part in parts)
    rows = chain.from_iterable(zip_longest(*parts))
    return torch.stack([row[:length] for row in rows if row is not None])


def read_calibration(given: StageInput) -> Tensor | None:
    """Token ids, [rows, length]. None if the job is not calibrated."""
    folder = given.inputs.get("calibrate")
    return load_file(folder / ROWS)["rows"] if folder else None
