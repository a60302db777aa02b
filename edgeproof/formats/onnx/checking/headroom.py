"""How close a file's fp16 values come to overflowing. A CPU computes them in fp32 and hides it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from edgeproof.errors import RunnerError
from edgeproof.formats.onnx.running.runner import OnnxRunner, session_options
from edgeproof.quantize.overflow import FP16_MAX
from edgeproof.records.evidence import Measurement, not_applicable

NAME = "fp16 headroom"


def check_headroom(file: Path, texts: list[list[int]]) -> Measurement:
    model = onnx.load(file, load_external_data=False)
    if not _mentions_fp16(model.graph):
        return not_applicable("runtime", NAME, "nothing is computed in fp16")
    exposed = {output.name for output in model.graph.output}
    computed = _activations(model.graph)
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in computed if x not in exposed)
    options = session_options()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(file.parent)
    )
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no base class.
        raise RunnerError(f"onnxruntime cannot expose the values in {file.name}: {error}") from None
    half = {each.name for each in session.get_outputs() if each.type == "tensor(float16)"}
    names = [name for name in computed if name in half]
    if not names:
        return not_applicable("runtime", NAME, "nothing is computed in fp16")
    runner = OnnxRunner(file, 0, session)
    peaks = np.zeros(len(names))
    for text in texts:
        tokens = np.array([text], np.int64)
        values = runner.run(names, tokens, np.ones_like(tokens), keep=min(8, len(text)))
        peaks = np.maximum(peaks, [np.abs(x.astype(np.float32)).max(initial=0) for x in values])
    peaks[np.isnan(peaks)] = np.inf
    worst = int(peaks.argmax())
    return Measurement(
        gate="runtime",
        name=NAME,
        value=FP16_MAX / peaks[worst],
        limit="min_fp16_headroom",
        detail=f"the largest of {len(names)} fp16 values is {peaks[worst]:.0f}, in {names[worst]}",
    )


def _mentions_fp16(graph: onnx.GraphProto) -> bool:
    """Whether any node could make an fp16 value from the tokens."""
    half = onnx.TensorProto.FLOAT16
    stored = {tensor.name for tensor in graph.initializer if tensor.data_type == half}
    return any(
        onnx.helper.get_node_attr_value(node, "to") == half
        if node.op_type == "Cast"
        else stored & set(node.input)
        for node in graph.node
        if node.op_type != "Gather"  # It only copies, such as a table's scales.
    )


def _activations(graph: onnx.GraphProto) -> list[str]:
    """The values that depend on the tokens. Masks, which sit at the limit by design, do not."""
    found = {"input_ids": None}
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not found.keys().isdisjoint(_reads(node)):
            found |= dict.fromkeys(filter(None, node.output))
    return list(found)[1:]


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in _reads(each))]
