"""Convert a model with the onnxruntime-genai builder, which needs its own environment."""

import json
import shutil
from pathlib import Path

import onnx

from benchmarks.building import with_config
from benchmarks.peers import Timing, environment, timed_once
from edgeproof.checkpoint.files import read_json

PINNED = ("onnxruntime-genai==0.11.4", "transformers==4.57.6")
UNDECLARED = ("torch", "onnx", "onnx-ir", "accelerate", "requests", "sympy")
VARIANTS = {"int4": [], "k_quant_mixed": ["--extra_options", "int4_algo_config=k_quant_mixed"]}


def genai_builder(
    source: Path, portable_config: Path, name: str, variant: str, work: Path
) -> tuple[Path, Timing]:
    """The builder's file, laid out for Transformers.js, and what making it cost.

    It runs transformers 4, which would misread the RoPE keys of a config that version 5 wrote.
    """
    folder = work / f"{name}-{variant}"
    file, record = folder / "onnx/model_q4.onnx", work / f"{folder.name}.json"
    if file.exists():
        return file, Timing.read(record)
    tools = environment(work / "peer", *PINNED, *UNDECLARED)
    source = with_config(source, read_json(portable_config), work / "source")
    places = ("-i", source, "-o", file.parent, "-c", work / "cache")
    options = ("-p", "int4", "-e", "cpu", *VARIANTS[variant])
    timing = timed_once(
        record, tools / "python", "-m", "onnxruntime_genai.models.builder", *places, *options
    )
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((folder / "config.json").read_text())
    config["transformers.js_config"] = {"use_external_data_format": {file.name: 1}}
    (folder / "config.json").write_text(json.dumps(config))
    rename_for_transformers_js(file)
    return file, timing


def rename_for_transformers_js(file: Path) -> None:
    model = onnx.load(file.with_name("model.onnx"), load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = f"{file.name}_data"
    file.write_bytes(model.SerializeToString())
    file.with_name("model.onnx").unlink()
    file.with_name("model.onnx.data").rename(f"{file}_data")
