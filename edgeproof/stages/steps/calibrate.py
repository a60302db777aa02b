"""The stage that makes the rows of tokens on which weights are fitted."""

from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save_file
from torch import Tensor

from edgeproof.checkpoint.device import on_device
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.stages.records import SIDECARS, StageInput
from edgeproof.stages.steps.source import checkpoint_of, function_of_kind, load

ROWS = "rows.safetensors"


def calibrate(given: StageInput, folder: Path) -> None:
    job = given.plan.job
    model = load(given, generating=not job.calibration_file)
    calibration_rows = function_of_kind(given)
    with TemporaryDirectory() as sidecars, on_device(model, job.device):
        tokenizer = write_sidecars(checkpoint_of(given), model, Path(sidecars) / SIDECARS)
        rows = calibration_rows(
            model, tokenizer, job.calibration_file, job.recipe.calibration_tokens, job.recipe.seed
        )
    save_file({"rows": rows.cpu()}, folder / ROWS)


def read_calibration(given: StageInput) -> Tensor | None:
    """Token ids, [rows, length]. None if the job is not calibrated."""
    folder = given.inputs.get("calibrate")
    return load_file(folder / ROWS)["rows"] if folder else None
