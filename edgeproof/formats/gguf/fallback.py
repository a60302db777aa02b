"""Models that have no graph. Their matrices are rounded as they leave the converter."""

from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from edgeproof_llama import gguf
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from edgeproof.checkpoint.load import window_of
from edgeproof.errors import InputError
from edgeproof.formats.fallback import FallbackExport
from edgeproof.formats.gguf.converter import Tensors, converting
from edgeproof.formats.gguf.mixture import Mixture
from edgeproof.formats.gguf.refusals import refuse_lost_window, refuse_unfit
from edgeproof.formats.gguf.writer import add_matrix, write_file
from edgeproof.quantize.rounding import round_to
from edgeproof.records.manifest import Layer, Quantization

METHOD = "search"


def accept(source: FallbackExport) -> None:
    refuse_unfit(source.tokenizer)
    if window := window_of(source.model.config, source.context):
        refuse_lost_window(source.tokenizer, window)
    if source.recipe.max_kl:
        raise InputError(
            f"max_kl: {source.name} takes the second route, where GGUF is not calibrated. "
            "Set bits_per_weight or max_size."
        )
    mixture = _mixture(source)  # The converter now meets every tensor.
    if source.recipe.quantized:
        mixture.layouts(source.recipe)


def quantize(source: FallbackExport, rows: Tensor | None) -> Quantization:
    mixture = _mixture(source)
    layouts = mixture.layouts(source.recipe)

    def store(name: str, data: Any, raw_dtype: Any = None) -> None:
        if name in layouts:
            weight = torch.from_numpy(data).flatten(0, -2)
            matrix = round_to(weight, layouts[name], torch.ones(weight.shape[1]))
            source.weights.put_matrix(name, matrix)

    _pass_through(source, store)
    return Quantization(
        bits_per_weight=mixture.bits_per_weight(layouts),
        layers=tuple(
            Layer(name=name, bits=layout.bits, group_size=layout.groups[0], method=METHOD)
            for name, layout in layouts.items()
        ),
        sizes_mb=mixture.sizes_mb(layouts),
        calibration=None,
        held_out_kl=None,
    )


def write(source: FallbackExport, folder: Path) -> None:
    def substitute(writer: Any, name: str, data: Any, raw_dtype: Any = None) -> None:
        if matrix := source.weights.matrix(name):
            add_matrix(writer, name, matrix, data.shape[:-2])
        else:
            gguf.GGUFWriter.add_tensor(writer, name, data, raw_dtype=raw_dtype)

    write_file(source, _tensors(source.model), {}, folder, substitute)


def _tensors(model: Any) -> Tensors:
    """As they are saved, which is how the converter knows them. transformers joins experts."""
    kept = dict(model.named_parameters()).keys() | dict(model.named_buffers())
    model._weight_conversions = None  # Those of the family, and not of this checkpoint's files.
    state = {name: tensor for name, tensor in model.state_dict().items() if name in kept}
    saved = revert_weight_conversion(model, state)
    return {name: partial(saved.__getitem__, name) for name in saved}


def _pass_through(source: FallbackExport, take: Callable[..., None]) -> None:
    with converting(source.tokenizer, "model", _tensors(source.model)) as new_converter:
        converter = new_converter()
        converter.gguf_writer.add_tensor = take
        converter.prepare_tensors()


def _mixture(source: FallbackExport) -> Mixture:
    matrices, others = {}, []

    def note(name: str, data: Any, raw_dtype: Any = None) -> None:
        if raw_dtype == gguf.GGMLQuantizationType.F16 and data.shape[-1] % 32 == 0:
            matrices[name] = (prod(data.shape[:-1]), data.shape[-1])
        else:
            others.append(data.nbytes)

    _pass_through(source, note)
    return Mixture(matrices, others, source.model.config.vocab_size)
