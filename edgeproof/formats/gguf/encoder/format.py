"""Embedding models and rerankers in GGUF, for llama-server and Ollama."""

from pathlib import Path
from typing import Any

import torch
from edgeproof_llama import gguf
from torch import Tensor, nn

from edgeproof.encoders.calibration import calibration_rows
from edgeproof.encoders.families import decoder
from edgeproof.encoders.token_ids import check_ids
from edgeproof.errors import InputError
from edgeproof.formats.encoder_interface import EncoderExport
from edgeproof.formats.gguf.encoder import runtime
from edgeproof.formats.gguf.encoder.layers import add_sizes, tensors_of
from edgeproof.formats.gguf.encoder.runner import EncoderServer
from edgeproof.formats.gguf.encoder.vocabulary import add_vocabulary, is_cased_wordpiece
from edgeproof.formats.gguf.encoder_refusals import ARCHITECTURES
from edgeproof.formats.gguf.library import Llama
from edgeproof.formats.gguf.traits import MODELFILE
from edgeproof.formats.gguf.vocabulary import tokenizer_name, vocabulary_file
from edgeproof.formats.gguf.writer import add_matrix, finish
from edgeproof.quantize.rounding import Quantized
from edgeproof.quantize.waiting import CallRecorder
from edgeproof.records.encoding import EMBEDDER

MOST_IN_FP16 = 65504 / 16
"""llama.cpp rounds the input of an fp16 matrix to fp16. One with larger inputs stays in fp32."""


def accept(export: EncoderExport) -> None:
    config = export.program.encoder.config
    window = getattr(config, "sliding_window", None) or export.encoding.limit
    is_sliding = decoder.SLIDING in decoder.layer_types(config) and window < export.encoding.limit
    if is_sliding and config.model_type not in ("gemma3_text", "modernbert"):
        raise InputError(
            f"llama.cpp has no sliding window for such a model. Set context to {window}, or use "
            "onnx-q8."
        )
    with vocabulary_file(_writer(export)) as file:
        llama = Llama(file)
        evidence = check_ids(
            "", lambda texts: [llama.encode(each, True) for each in texts], export.program.reader
        )
    if evidence.measurements[0].status == "failed":
        detail = evidence.measurements[0].detail
        raise InputError(
            f"llama.cpp's tokenizer cannot read this model's text: {detail}. Use onnx-q8."
        )


def write(export: EncoderExport, folder: Path) -> None:
    writer = _writer(export)
    in_fp32 = _overflowing(export)
    for name, part in tensors_of(export.program, writer.arch):
        if isinstance(part, Tensor):
            _add_floats(
                writer, name, part, half=name.startswith("dense") and export.recipe.quantized
            )
            continue
        if getattr(part, "bias", None) is not None:
            _add_floats(
                writer, f"{name}.bias", _in_order(export, writer.arch, name, part.bias), False
            )
        is_matrix = isinstance(part, nn.Linear | nn.Embedding)
        weight = _in_order(
            export, writer.arch, name, export.matrix(part) if is_matrix else part.weight
        )
        if isinstance(weight, Quantized):
            add_matrix(writer, f"{name}.weight", weight)
        else:
            _add_floats(writer, f"{name}.weight", weight, half=is_matrix and part not in in_fp32)
    file = finish(writer, folder, export.name, export.recipe)
    if export.encoding.kind == EMBEDDER and not is_cased_wordpiece(export.program.reader):
        limit = export.encoding.limit
        lines = [
            f"FROM ./{file.name}",
            f"PARAMETER num_ctx {limit}",
            f"PARAMETER num_batch {limit}",
        ]
        (folder / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def _writer(export: EncoderExport) -> Any:
    """With all but the tensors."""
    program = export.program
    writer = gguf.GGUFWriter(None, ARCHITECTURES[program.encoder.config.model_type])
    writer.add_name(tokenizer_name(export.name, program.reader.tokenizer))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if isinstance(export.credits.get("license"), str):
        writer.add_license(export.credits["license"])
    add_sizes(writer, program)
    add_vocabulary(
        writer, program.reader, program.encoder.model.get_input_embeddings().num_embeddings
    )
    return writer


def _add_floats(writer: Any, name: str, tensor: Tensor, half: bool) -> None:
    writer.add_tensor(
        name, tensor.to(torch.float16 if half else torch.float32).contiguous().numpy()
    )


def _in_order(export: EncoderExport, architecture: str, name: str, rows: Any) -> Any:
    """For its Llama, llama.cpp turns neighbouring numbers of a head, and not its two halves."""
    if architecture != "llama" or not name.endswith(("attn_q", "attn_k")):
        return rows
    size = export.program.body.layers[0].self_attn.head_dim
    count = len(rows.values if isinstance(rows, Quantized) else rows)
    order = torch.arange(count).view(-1, 2, size // 2).mT.flatten()
    return rows.rows(order) if isinstance(rows, Quantized) else rows[order]


def _overflowing(export: EncoderExport) -> set[nn.Module]:
    network = export.network
    calls = CallRecorder(network.weights)
    network.logits(calibration_rows(export.program, None, tokens=512, seed=0), calls)
    large = {matrix for matrix, x in calls.first_inputs.items() if x.abs().max() > MOST_IN_FP16}
    return {module for module, matrix in network.matrices.items() if matrix in large}


load = EncoderServer
check_runtime = runtime.check_runtime
