"""Write a model's tensors, through the converter, into one file with Ollama's beside it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from edgeproof_llama import gguf
from torch import Tensor

from edgeproof.config.recipe import Recipe
from edgeproof.formats import FORMATS
from edgeproof.formats.gguf.block_types import NAMES
from edgeproof.formats.gguf.blocks import pack
from edgeproof.formats.gguf.converter import Tensors, converting
from edgeproof.formats.gguf.fp16_range import overflowing
from edgeproof.formats.gguf.ollama.modelfile import write_modelfile
from edgeproof.formats.gguf.reorder import reordered
from edgeproof.formats.gguf.traits import SLOTS
from edgeproof.formats.interface import Export
from edgeproof.quantize.rounding import Quantized

MIXED = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
"""llama.cpp names a file of these types only as a mixture."""
MARKS: dict[str | None, str] = {"Q3_K_M": "q3", "IQ4_XS": "xs", SLOTS[4]: "q4", SLOTS[8]: "q8"}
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
    kind = gguf.GGMLQuantizationType[NAMES[matrix.layout]]
    blocks = pack(matrix).unflatten(0, (*stacked, -1))
    gguf.GGUFWriter.add_tensor(writer, name, blocks.numpy(), raw_dtype=kind)


def finish(writer: Any, folder: Path, name: str, recipe: Recipe) -> Path:
    """Write the file, which is named for the type that most of its layers' weights have."""
    weights = Counter[str]()
    for tensor_name, tensor in writer.tensors[0].items():
        if tensor_name.startswith("blk.") and tensor.dtype.name in NAMES.values():
            weights[tensor.dtype.name] += prod(tensor.shape)
    most = max(weights, key=weights.__getitem__, default="F16") if recipe.quantized else "F16"
    kind = MIXED.get(most, most)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    slot = FORMATS[recipe.format].variant(recipe.model_dump())
    file = folder / f"{name}-{_mark(slot, kind)}{kind}.gguf"
    writer.write_header_to_file(path=file)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _mark(slot: str | None, kind: str) -> str:
    """Recipes may share a folder, so a file whose type could be another's is marked."""
    usual_slot = kind if kind in ("F16", SLOTS[8]) else SLOTS[4]
    return "" if slot == usual_slot else f"{MARKS[slot]}-"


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
        file = finish(writer, folder, export.name, recipe)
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
