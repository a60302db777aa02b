"""Move the outliers of each layer's input into its weights, as far as that lowers the error.

Xiao et al., arXiv 2211.10438. Here the share that is moved is measured for each layer.
"""

from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from edgeproof.checkpoint.matmul import linear
from edgeproof.encoders.calibration import SHORT_ROW, calibration_rows
from edgeproof.encoders.network import EncoderNetwork
from edgeproof.quantize.fitting import JUDGED_ROWS, joined_weight
from edgeproof.quantize.layout import Layout, Scheme
from edgeproof.quantize.network import Kernels
from edgeproof.quantize.rounding import round_to
from edgeproof.quantize.simulate import runtime_inputs

GAINS = "smoothing.safetensors"
TOKENS = 2048
JUDGES = 2
"""So many rows judge the gains that the others give."""
PEAKED_ROWS = 32
SHARES = (0.25, 0.4, 0.5, 0.6, 0.7, 0.85)


def smooth(network: EncoderNetwork, layout: Layout) -> None:
    """Set the network's gains, for weights that will be rounded to this layout.

    They come from our own text, whatever the recipe's, since narrow text hides some outliers.
    """
    rows = calibration_rows(network.program, None, TOKENS, seed=0, longest=SHORT_ROW)
    gains: dict[str, Tensor] = {}
    with closing(network.start(rows, Kernels(network.weights))) as original:
        for unit in network.inventory.units:
            if layout.fits(unit.width):
                weight = joined_weight(unit, network.weights)
                gain = _best_gain(original.input_of(unit), weight, layout, network.scheme)
                gains |= {matrix.name: gain for matrix in unit.matrices if gain is not None}
    network.gains = gains


def write_gains(network: EncoderNetwork) -> None:
    gains = {name: gain.cpu().clone() for name, gain in network.gains.items()}
    save_file(gains, network.weights.folder / GAINS)


def read_gains(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / GAINS) if (folder / GAINS).exists() else {}


def _best_gain(x: Tensor, weight: Tensor, layout: Layout, scheme: Scheme) -> Tensor | None:
    """[width], from the inputs, [rows, tokens, width]. None if no gain helps."""
    judged = x[:JUDGES]
    peaks = x[min(JUDGES, len(x) - 1) :].abs().amax((0, 1))
    peaks = peaks.clamp(min=peaks.median().clamp(min=1e-6))
    columns = weight.square().mean(0).sqrt()
    columns = columns.clamp(min=columns.median().clamp(min=1e-6) / 10)
    weight = _sample(weight)
    expected = linear(judged, weight)
    size = expected.square().mean(-1, keepdim=True).clamp(min=1e-12)

    def error(gain: Tensor | None) -> float:
        factor = 1 if gain is None else gain
        rounded = round_to(weight / factor, layout).dequantize()
        actual = linear(runtime_inputs(judged * factor, scheme, layout), rounded)
        return float(((actual - expected).square() / size).mean())

    gains = (columns ** (1 - share) / peaks**share for share in SHARES)
    return min((None, *(gain / gain.median() for gain in gains)), key=error)


def _sample(weight: Tensor) -> Tensor:
    """The rows with the largest weights, which a gain harms most, and a sample of the rest."""
    by_peak = weight[weight.abs().amax(1).argsort(descending=True, stable=True)]
    stride = len(weight) // JUDGED_ROWS + 1
    return torch.cat([by_peak[:PEAKED_ROWS], by_peak[PEAKED_ROWS::stride] * stride**0.5])
