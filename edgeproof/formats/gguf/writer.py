"""Write a model's tensors, through the converter, into one file with Ollama's beside it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from edgeproof_llama import gguf
from torch import Tensor

from edgeproof.formats.gguf.blocks import pack
from edgeproof.formats.gguf.converter import Tensors, converting
from edgeproof.formats.gguf.fp16_range import overflowing
from edgeproof.formats.gguf.ollama.modelfile import write_modelfile
from edgeproof.formats.gguf.reorder import reordered
from edgeproof.formats.gguf.scheme import TYPE_NAMES
from edgeproof.formats.gguf.traits import TYPES
from edgeproof.formats.interface import Export
from edgeproof.quantize.rounding import Quantized

LARGE = 2**26
"""A tensor of more weights is given in fp16, since the converter would copy it into fp32."""


@dataclass(frozen=True)
class Stored:
    """Where the quantiser left one of the source's tensors."""

    matrix: Callable[[], Quantized | None]
    transposed: bool = False
    """The source has it as [width, rows]."""


def add_matrix(writer: Any, name: str, matrix: Quantized, stacked: tuple[int, ...] = ()) -> None:
    """Add integers to llama.cpp's writer. With `stacked`, the rows are those of many experts."""
    kind = gguf.GGMLQuantizationType[TYPE_NAMES[matrix.bits]]
    blocks = pack(matrix).unflatten(0, (*stacked, -1))
    gguf.GGUFWriter.add_tensor(writer, name, blocks.numpy(), raw_dtype=kind)


def write_file(
    export: Export,
    tensors: Tensors,
    integers: dict[str, Stored],
    folder: Path,
    add_tensor: Callable[..., None] | None = None,
) -> None:
    """`add_tensor` takes the place of that method of llama.cpp's writer."""
    source = export.tokenizer
    recipe = export.recipe
    file = folder / f"{export.name}-{TYPES[recipe.bits]}.gguf"
    with converting(source, export.name, tensors, export.about.credits) as new_converter:
        converter = new_converter()
        # Some families keep tensors back to join them, so row numbers go through another.
        twin = new_converter()
        writer = converter.gguf_writer
        if not recipe.quantized:
            converter.in_fp32 = overflowing(export.model, source)
        converter.get_tensors = lambda: _floats(converter, twin, integers)
        if add_tensor:
            writer.add_tensor = partial(add_tensor, writer)
        converter.prepare_tensors()
        converter.prepare_metadata(vocab_only=False)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{TYPES[recipe.bits]}"])
        writer.write_header_to_file(path=file)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    write_modelfile(source, file, export.context, export.about.tools)


def _floats(converter: Any, twin: Any, integers: dict[str, Stored]) -> Iterator[tuple[str, Tensor]]:
    """What is left for the converter to store. Integers go straight to its writer."""
    for name, make in converter.model_tensors.items():
        stored = integers.get(converter.given_as.get(name))
        matrix = stored.matrix() if stored else None
        if not stored or not matrix:
            tensor = make()
            yield name, tensor.to(torch.float16) if tensor.numel() > LARGE else tensor
            continue
        tensors = reordered(twin, name, matrix, stored.transposed)
        if tensors:
            for new_name, part in tensors.items():
                add_matrix(converter.gguf_writer, new_name, part)
        else:
            yield name, matrix.dequantize().T if stored.transposed else matrix.dequantize()
