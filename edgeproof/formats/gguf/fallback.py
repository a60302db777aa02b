"""Models that have no graph. The converter makes the file's tensors, and integers replace them.

The quantiser fits the model's own matrices. A tensor that is not rows of one of those, since the
converter computed or transposed it, is rounded as it is.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from edgeproof_llama import gguf
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from edgeproof.formats.fallback.network import ModuleNetwork
from edgeproof.formats.gguf.block_types import Q4_0
from edgeproof.formats.gguf.converter import Tensors, converting
from edgeproof.formats.gguf.placement import RowFinder
from edgeproof.formats.gguf.writer import add_matrix, write_file
from edgeproof.formats.interface import Export
from edgeproof.quantize.inventory import Inventory, Matrix, Part, Unit, layer_in
from edgeproof.quantize.network import Network
from edgeproof.quantize.store import Weights

Array = NDArray[Any]


def accept(export: Export) -> None:
    """Let the converter meet every tensor. For a quantised recipe, `network` does that."""
    if not export.recipe.quantized:
        _convert(export, _saved_tensors(export.model), lambda name, data, raw_dtype: None)


def network(export: Export) -> Network:
    """The model's network, with the file's matrices as its inventory."""
    tensors = _saved_tensors(export.model)
    modules = ModuleNetwork(export.model, export.weights, export.scheme)
    finder = _finder(modules)
    unplaced: dict[Matrix | None, dict[str, Array]] = {}
    other_bytes = []

    def take(name: str, data: Array, raw_dtype: Any) -> None:
        if not _is_matrix(data, raw_dtype):
            other_bytes.append(data.nbytes)
            return
        placement = finder.find(name, data)
        source = placement.matrix if placement else None
        unplaced.setdefault(source, {})[name] = data
        # A matrix that is only partly in the file as it is cannot be fitted for it.
        if source and finder.is_placed(source):
            del unplaced[source]

    _convert(export, tensors, take)
    converted = {name: data for group in unplaced.values() for name, data in group.items()}

    def source_tensor(name: str) -> Tensor:
        if name not in converted:
            return export.weights.source(name)
        return torch.from_numpy(converted[name]).flatten(0, -2).to(torch.get_default_device())

    inventory = _file_inventory(modules.inventory, finder, converted)
    modules.inventory = replace(inventory, floats=sum(other_bytes) // 4)
    modules.weights = Weights(source_tensor, export.weights.folder)
    return modules


def write(export: Export, folder: Path) -> None:
    tensors = _saved_tensors(export.model)
    if not export.recipe.quantized:
        write_file(export, tensors, {}, folder)
        return
    weights = export.weights
    finder = _finder(ModuleNetwork(export.model, weights, export.scheme))

    def add_tensor(writer: Any, name: str, data: Array, raw_dtype: Any = None) -> None:
        placement = finder.find(name, data) if _is_matrix(data, raw_dtype) else None
        fitted = weights.matrix(placement.matrix.name) if placement else None
        integers = placement.take(fitted) if placement and fitted else weights.matrix(name)
        if integers:
            add_matrix(writer, name, integers, data.shape[:-2])
        else:
            gguf.GGUFWriter.add_tensor(writer, name, data, raw_dtype=raw_dtype)

    write_file(export, tensors, {}, folder, add_tensor)


def _saved_tensors(model: PreTrainedModel) -> Tensors:
    """As they are saved, which is how the converter knows them. transformers joins experts."""
    kept = dict(model.named_parameters()).keys() | dict(model.named_buffers())
    model._weight_conversions = None  # Those of the family, and not of this checkpoint's files.
    state = {name: tensor for name, tensor in model.state_dict().items() if name in kept}
    saved = revert_weight_conversion(model, state)
    return {name: partial(saved.__getitem__, name) for name in saved}


def _convert(export: Export, tensors: Tensors, take: Callable[..., None]) -> None:
    """Call `take(name, data, raw_dtype)` with each tensor that the file would have."""
    with converting(export.tokenizer, "model", tensors) as new_converter:
        converter = new_converter()
        converter.gguf_writer.add_tensor = take
        converter.prepare_tensors()


def _is_matrix(data: Array, raw_dtype: Any) -> bool:
    """Whether it may be quantised. The converter leaves norms and routers in fp32."""
    return bool(raw_dtype == gguf.GGMLQuantizationType.F16 and Q4_0.fits(data.shape[-1]))


def _finder(modules: ModuleNetwork) -> RowFinder:
    inventory = modules.inventory
    return RowFinder((*inventory.blocks, *inventory.tables), modules.weights.source)


def _file_inventory(model: Inventory, finder: RowFinder, converted: dict[str, Array]) -> Inventory:
    """The model's matrices that the file has as they are, and the converter's own."""
    units = []
    for unit in model.units:
        placed = tuple(filter(finder.is_placed, unit.matrices))
        if placed:
            units.append(replace(unit, matrices=placed))
    tables = list(filter(finder.is_placed, model.tables))
    for name, data in converted.items():
        part = _part_of(name, model)
        matrix = Matrix(name, name, prod(data.shape[:-1]), data.shape[-1], part, observed=False)
        if part == Part.BLOCKS:
            units.append(Unit((matrix,)))
        else:
            tables.append(matrix)
    return replace(model, units=tuple(units), tables=tuple(tables), unquantized=())


def _part_of(name: str, model: Inventory) -> Part:
    """By a tensor's name in the file."""
    if layer_in(name) is not None:
        return Part.BLOCKS
    tables = {"token_embd.weight": model.embedding.part, "output.weight": Part.HEAD}
    return tables.get(name, Part.OTHER_TABLES)
