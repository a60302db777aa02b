"""ONNX, laid out for Transformers.js."""

from pathlib import Path

import onnx
from onnx import helper

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import Recipe
from edgeproof.errors import InputError
from edgeproof.formats.interface import Export
from edgeproof.formats.onnx import runtime
from edgeproof.formats.onnx.builder import Builder
from edgeproof.formats.onnx.data import DataFiles
from edgeproof.formats.onnx.decoder import Decoder
from edgeproof.formats.onnx.folder import DATA_FILES, FILES, SECTION, dtype_of, merge_config
from edgeproof.formats.onnx.precision import half_nodes
from edgeproof.formats.onnx.runner import OnnxRunner
from edgeproof.graph.nodes import Graph
from edgeproof.quantize.layout import Layout, Scheme

OPSETS = {"": 21, "com.microsoft": 1}
IR_VERSION = 10


def accept(graph: Graph, tokenizer: Tokenizer, recipe: Recipe) -> None:
    for node in graph.attentions:
        if node.shape[-1] % 8:
            raise InputError(
                f"ONNX's fused attention takes heads whose size is a multiple of 8, and this "
                f"model's is {node.shape[-1]}. Use an ExecuTorch recipe."
            )


def scheme(recipe: Recipe) -> Scheme:
    high = Layout(bits=8, groups=(128, 64, 32, 16), scale_type="float16")
    low = Layout(bits=4, groups=(recipe.group_size or 32,), scale_type="float16")
    return Scheme(low=low if recipe.bits == 4 else high, high=high, table=high, bytes_per_node=2400)


def write(export: Export, folder: Path) -> None:
    dtype = dtype_of(export.recipe.model_dump())
    file = folder / "onnx" / FILES[dtype]
    file.parent.mkdir(exist_ok=True)
    b = Builder(DataFiles(file))
    half = half_nodes(export) if export.recipe.half else set()
    Decoder(b, export.graph, export.weights, half, export.context).build()
    model = helper.make_model(
        helper.make_graph(b.nodes, "decoder", b.inputs, b.outputs, b.initializers),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="edgeproof",
    )
    helper.set_model_props(model, {"context_length": str(export.context)})
    onnx.save(model, file)
    config = read_json(folder / "config.json")
    ours = {SECTION: {"dtype": dtype, DATA_FILES: {file.name: b.data.count}}}
    write_json(folder / "config.json", merge_config(config, config | ours))


load, check_runtime = OnnxRunner, runtime.check_runtime
