"""Encoders in ONNX, for Transformers.js's stock pipelines."""

from pathlib import Path

import torch

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.kind import DECODERS
from edgeproof.formats.encoder_interface import EncoderExport
from edgeproof.formats.onnx.encoder import runtime
from edgeproof.formats.onnx.encoder.graph import EncoderGraph
from edgeproof.formats.onnx.encoder.runner import EncoderSession
from edgeproof.formats.onnx.folder import DATA_FILES, FILES, SECTION, dtype_of
from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.formats.onnx.writing.data import DataFiles
from edgeproof.records.encoding import EMBEDDER, TAGGER

KEPT = ("id2label", "label2id", "problem_type", "vocab_size", "pad_token_id")


def accept(export: EncoderExport) -> None:
    """Transformers.js reads every tokenizer, and ONNX has every operation."""


def write(export: EncoderExport, folder: Path) -> None:
    dtype = dtype_of(export.recipe.model_dump())
    file = folder / "onnx" / FILES[dtype]
    file.parent.mkdir(exist_ok=True)
    b = Builder(DataFiles(file))
    graph = EncoderGraph(b, export)
    _add_outputs(graph, export.program.run(graph))
    b.save("encoder", export.encoding.limit)

    config = read_json(folder / "config.json")
    if config["model_type"] in DECODERS or (config["model_type"], export.encoding.kind) == (
        "albert",
        TAGGER,
    ):
        # It has no such class for these. A type tells it only that there is no cache.
        kept = {key: config[key] for key in KEPT if key in config}
        config = kept | {"model_type": "bert", "source_config": config}
    ours = {SECTION: {"dtype": dtype, DATA_FILES: {file.name: b.data.count}}}
    write_json(folder / "config.json", config | ours)


def _add_outputs(graph: EncoderGraph, y: str) -> None:
    """Transformers.js pools `last_hidden_state` as its caller says, and reads nothing else.

    So that holds the finished vector at every token, and any pooling gives it.
    """
    b = graph.b
    kind = graph.export.encoding.kind
    width = graph.export.program.width
    by_token = (torch.float32, "batch_size", "sequence_length", width)
    if kind == TAGGER:
        b.node("Identity", [y], [b.output("logits", *by_token)])
        return
    if kind == EMBEDDER:
        shape = b.concat([b.op("Shape", graph.ids), b.value([1])], 0)
        b.node("Expand", [y, shape], [b.output("last_hidden_state", *by_token)])
    name = "sentence_embedding" if kind == EMBEDDER else "logits"
    b.node("Squeeze", [y, [1]], [b.output(name, torch.float32, "batch_size", width)])


load = EncoderSession
check_runtime = runtime.check_runtime
