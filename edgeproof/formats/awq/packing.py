"""One quantised layer's tensors and config, in each of the two kinds of checkpoint."""

from typing import Any

import torch
from torch import Tensor

from edgeproof.quantize.rounding import Quantized

GEMM_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
"""The order in which AutoAWQ puts eight outputs into one 32-bit word."""


def compressed_tensors(matrix: Quantized) -> dict[str, Tensor]:
    """A layer's tensors by their suffixes. Its integers are packed by rows, in int32 words."""
    packed = matrix.nibbles() if matrix.bits == 4 else matrix.values.view(torch.uint8) ^ 0x80
    return {
        "weight_packed": packed.contiguous().view(torch.int32),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor(matrix.values.shape),
    }


def compressed_tensors_config(
    layers: dict[str, tuple[int, int]], floats: list[str]
) -> dict[str, Any]:
    """The `quantization_config`. `layers` gives each quantised layer's bits and group size."""
    groups = {
        f"group_{index}": {
            "targets": [name for name, layout in layers.items() if layout == (bits, group)],
            "format": "pack-quantized",
            "weights": {
                "num_bits": bits,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": group,
            },
        }
        for index, (bits, group) in enumerate(sorted(set(layers.values())))
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": floats,
    }


def gemm(matrix: Quantized) -> dict[str, Tensor]:
    """A layer's tensors by their suffixes. Its integers are int32 words, [width, rows / 8]."""

    def words(values: Tensor) -> Tensor:  # [inputs, outputs] -> [inputs, outputs / 8]
        ordered = values.unflatten(1, (-1, 8))[..., GEMM_ORDER].flatten(1)
        return (
            Quantized(ordered, matrix.scales, matrix.layout)
            .nibbles()
            .contiguous()
            .view(torch.int32)
        )

    scales = matrix.scales.T.contiguous()
    zeros = torch.zeros(scales.shape, dtype=torch.int8)
    return {"qweight": words(matrix.values.T), "qzeros": words(zeros), "scales": scales}


def gemm_config(layers: dict[str, tuple[int, int]], floats: list[str]) -> dict[str, Any]:
    """The same for AutoAWQ's layout, in which all layers are alike."""
    ((bits, group),) = set(layers.values())
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": bits,
        "group_size": group,
        "zero_point": True,
        "modules_to_not_convert": floats,
    }
