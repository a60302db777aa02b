"""The largest buffer that a file needs for a prompt of the full context."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime as ort

from edgeproof.checks.divergence import kl_between
from edgeproof.formats.onnx.checking.batches import KEEP
from edgeproof.formats.onnx.running.external import messages
from edgeproof.formats.onnx.running.runner import OnnxRunner, open_session, session_options
from edgeproof.records.evidence import Measurement

FIRST_TOKENS = 1024
STEP = 256
GIVE_UP_MIB = 512
"""Longer prompts are not tried past this, since they might take all of this machine's memory."""
BYTES = {"bool": 1, "int8": 1, "uint8": 1, "float16": 2, "int64": 8}


def check_buffers(file: Path, tokens: list[int]) -> list[Measurement]:
    """Prompts double in length up to all of `tokens`. onnxruntime's profile has every shape."""
    plain = _plain_attentions(file)
    halvings = max(0, math.ceil(math.log2(len(tokens) / FIRST_TOKENS)))
    for length in (len(tokens) >> times for times in range(halvings, -1, -1)):
        events = _profile(file, tokens[:length])
        size, name = max(each for event in events for each in _buffers(event, plain))
        if size > GIVE_UP_MIB * 2**20:
            break
    largest = Measurement(
        gate="runtime",
        name="largest buffer (MiB)",
        value=size / 2**20 * len(tokens) / length,
        limit="max_buffer_mib",
        detail=f"a prompt of {length} tokens needs {size / 2**20:.4g} MiB in {name}",
    )
    # Not the profile's logits. Below the default level, onnxruntime may leave a Cast before an fp16
    # MatMulNBits' scales, and then packs its weights wrongly.
    runner = OnnxRunner(file, 0)
    logits = runner.feed(tokens[:length], KEEP)
    runner.reset()
    for start in range(0, length - KEEP, STEP):
        runner.feed(tokens[start : min(start + STEP, length - KEEP)])
    expected = runner.feed(tokens[length - KEEP : length], KEEP)
    agreement = Measurement(
        gate="runtime",
        name="long prompt in one step KL",
        value=kl_between(expected, logits),
        limit="max_runtime_kl",
    )
    return [largest, agreement]


def _profile(file: Path, tokens: list[int]) -> list[dict[str, Any]]:
    with TemporaryDirectory(prefix="edgeproof-") as scratch:
        options = session_options()
        # Higher levels fuse what only a CPU would.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.enable_profiling = True
        options.profile_file_prefix = f"{scratch}/profile"
        session = open_session(file, options)
        OnnxRunner(file, 0, session).feed(tokens, KEEP)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    return [event for event in events if event["name"].endswith("_kernel_time")]


def _buffers(event: dict[str, Any], plain: set[str]) -> Iterator[tuple[int, str]]:
    name = event["name"].removesuffix("_kernel_time")
    shapes = event["args"]
    inputs, outputs = (
        [pair for each in shapes[side] for pair in each.items()]
        for side in ("input_type_shape", "output_type_shape")
    )
    for kind, shape in inputs + outputs:
        yield BYTES.get(kind, 4) * math.prod(shape), name
    if name in plain:
        (kind, (_, new, width)), (_, (_, _, total, size)) = outputs[:2]
        yield BYTES.get(kind, 4) * width // size * new * total, f"the scores of {name}"


def _plain_attentions(file: Path) -> set[str]:
    """Those that WebGPU keeps off its flash kernel, and so holds all the scores of."""
    return {
        node.name
        for node in messages(onnx.load(file, load_external_data=False), onnx.NodeProto)
        if node.op_type == "GroupQueryAttention"
        and any(each.name == "smooth_softmax" and each.i == 1 for each in node.attribute)
    }
