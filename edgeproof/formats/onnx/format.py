"""ONNX, laid out for Transformers.js."""

from pathlib import Path

from edgeproof.checkpoint.files import read_json, write_json
from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.config.recipe import OnnxRecipe
from edgeproof.errors import InputError
from edgeproof.formats.interface import Export, graph_network, tokenizer_beside
from edgeproof.formats.onnx.checking import runtime
from edgeproof.formats.onnx.folder import DATA_FILES, FILES, SECTION, dtype_of, folder_of
from edgeproof.formats.onnx.running.runner import OnnxRunner
from edgeproof.formats.onnx.writing import wasm
from edgeproof.formats.onnx.writing.builder import Builder
from edgeproof.formats.onnx.writing.data import DataFiles
from edgeproof.formats.onnx.writing.decoder import Decoder
from edgeproof.formats.onnx.writing.model_type import loadable
from edgeproof.formats.onnx.writing.precision import half_nodes


def accept(export: Export) -> None:
    graph = export.graph
    if not graph.attentions:
        raise InputError(
            "Transformers.js reads a text's length from an attention's cache, and this model has "
            "no attention. Use an ExecuTorch recipe."
        )
    for node in graph.attentions:
        if graph.input_shape(node, 1) != graph.input_shape(node, 2):
            raise InputError(
                f"ONNX's fused attention takes keys and values of one size, and those of "
                f"{node.name} differ. Use an ExecuTorch recipe."
            )
        if node.shape[-1] % 8:
            raise InputError(
                f"ONNX's fused attention takes heads whose size is a multiple of 8, and this "
                f"model's is {node.shape[-1]}. Use an ExecuTorch recipe."
            )


def write(export: Export, folder: Path) -> list[str]:
    dtype = dtype_of(export.recipe.model_dump())
    file = folder / "onnx" / FILES[dtype]
    file.parent.mkdir(exist_ok=True)
    b = Builder(DataFiles(file))
    half = half_nodes(export) if export.recipe.of(OnnxRecipe).half else set()
    decoder = Decoder(b, export.graph, export.weights, half, export.context)
    decoder.build()
    b.save("decoder", export.context)
    config = loadable(read_json(folder / "config.json"), export.graph)
    switch = decoder.state.switch
    devices = wasm.overrides(switch.size) if switch else {}
    ours = {SECTION: {"dtype": dtype, DATA_FILES: {file.name: b.data.count}} | devices}
    # Any section that the source has is about its maker's own ONNX files.
    write_json(folder / "config.json", config | ours)
    return []


def load_tokenizer(file: Path) -> Tokenizer:
    return tokenizer_beside(file, folder_of(file))


network = graph_network
load = OnnxRunner
check_runtime = runtime.check_runtime
