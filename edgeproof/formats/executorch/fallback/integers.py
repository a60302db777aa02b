"""Put the quantiser's integers and rotations into a model's modules, for `torch.export` to see."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.quantization import IntxUnpackedToInt8Tensor
from transformers import PreTrainedModel

from edgeproof.formats.fallback.layers import embed_with
from edgeproof.formats.fallback.network import matrices_of
from edgeproof.quantize.rotation import hadamard
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.store import Weights


class LastResult:
    """Kept outside the module, since `torch.export` lets none set tensors on itself."""

    x: Tensor | None = None
    y: Tensor


class Rotation(nn.Module):
    """`rotate(x * gain)`, computed once for all the layers that read the same `x`."""

    gain: Tensor

    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.register_buffer("gain", gain.clone())
        self.hadamard = nn.Parameter(hadamard(len(gain)), requires_grad=False)
        self.last = LastResult()

    def forward(self, x: Tensor) -> Tensor:
        if self.last.x is not x:
            self.last.x = x
            self.last.y = self.mix(x * self.gain)
        return self.last.y

    def mix(self, x: Tensor) -> Tensor:
        """The Hadamard matrix alone, as a linear layer, which XNNPACK takes."""
        return F.linear(x.reshape(-1, len(self.hadamard)), self.hadamard).view(x.shape)


def give_integers(model: PreTrainedModel, weights: Weights) -> None:
    """Change a plain model in place, wherever the quantiser has stored a matrix."""
    rotations: dict[bytes, Rotation] = {}
    for module, matrix in matrices_of(model).items():
        integers = weights.matrix(matrix.name)
        if integers is None:
            continue
        gain = weights.gain(matrix.name)
        rotation = None
        if gain is not None:
            key = gain.numpy().tobytes()
            if key not in rotations:  # The first layer that needs it owns it.
                rotations[key] = Rotation(gain)
                module.add_module("rotation", rotations[key])
            rotation = rotations[key]
        if isinstance(module, nn.Embedding):
            _give_to_table(module, integers, rotation)
        else:
            _give_to_linear(module, integers, rotation)


def _give_to_linear(module: nn.Module, integers: Quantized, rotation: Rotation | None) -> None:
    """The layer then rounds its input to 8 bits too."""
    weight = IntxUnpackedToInt8Tensor(
        integers.values,
        integers.scales.float(),
        torch.zeros_like(integers.scales, dtype=torch.int8),
        getattr(torch, f"int{integers.bits}"),
        (1, integers.group),
        torch.float32,
        "int8_asym_per_token",
    )
    module.weight = nn.Parameter(weight, requires_grad=False)
    if rotation:
        module.register_forward_pre_hook(lambda _, inputs: (rotation(inputs[0]),))


def _give_to_table(module: nn.Embedding, integers: Quantized, rotation: Rotation | None) -> None:
    module.register_buffer("integers", integers.values)
    module.register_buffer("scales", integers.scales.flatten())

    def rows_of(tokens: Tensor) -> Tensor:
        table = (module.integers, module.scales, None, -128, 127)
        rows: Tensor = torch.ops.quantized_decomposed.embedding_byte(*table, tokens)
        if rotation:  # A tied table is stored as the head takes it.
            return rotation.mix(rows) * rotation.gain
        return rows

    vars(module)["forward"] = partial(embed_with, rows_of, module)
