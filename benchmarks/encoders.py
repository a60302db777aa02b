"""An encoder beside its peers: `python -m benchmarks.encoders MODEL --text FILE --work DIR`.

FILE has a `text` column. The ONNX peer is `--peer`'s 8-bit file on the Hub, or else optimum's.
With llama-quantize on PATH, an embedding model's `Q8_0` is measured too.
"""

import argparse
import shutil
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from benchmarks.building import build, plan_of
from benchmarks.peers import environment, timed_once
from benchmarks.quality import print_head, print_row
from edgeproof import formats
from edgeproof.checkpoint.reader import Reader
from edgeproof.config.rows import RowFile
from edgeproof.data.labelled import read_examples
from edgeproof.encoders.closeness import figures
from edgeproof.encoders.original import original_of
from edgeproof.encoders.outputs import Runner
from edgeproof.encoders.probes import Probe
from edgeproof.encoders.sidecars import load_program
from edgeproof.formats.encoder_interface import shipped_with
from edgeproof.formats.locate import locate
from edgeproof.records.encoding import EMBEDDER, Text
from edgeproof.stages.records import JobPlan

RECIPES = ("onnx-q8", "onnx-q4", "xnnpack-8da8w", "xnnpack-8da4w")
GGUF_RECIPES = ("gguf-q8", "gguf-q4")
TEXTS = 300
CALLS = {16: 40, 256: 5}
"""In a round, by the text's length in tokens."""


def ours(model: str, recipe: str) -> Path:
    return locate(build(plan_of(model, recipe), checks=False)["lower"].folder)[1]


def optimum_onnx(plan: JobPlan, work: Path) -> Path:
    tools = environment(work / "optimum-onnx", "optimum-onnx[onnxruntime]") / "optimum-cli"
    whole = work / "optimum-fp32"
    out = work / "optimum-int8"
    export = ("export", "onnx", "--model", plan.checkpoint.folder, "--task", plan.kind, whole)
    timed_once(work / "export.json", tools, *export)
    quantize = ("onnxruntime", "quantize", "--avx512_vnni", "--onnx_model", whole, "-o", out)
    timed_once(work / "quantize.json", tools, *quantize)
    return out / "model_quantized.onnx"


def stock_q8_0(model: str, work: Path) -> Path:
    file = work / "Q8_0.gguf"
    timed_once(work / "Q8_0.json", "llama-quantize", ours(model, "gguf-f16"), file, "Q8_0")
    return file


def speeds(runners: dict[str, Runner], text: Text, calls: int, rounds: int) -> dict[str, float]:
    """Texts a second, one at a time and with its tokenizer. The runners take turns."""
    found = defaultdict(list)
    for _ in range(rounds):
        for name, runner in runners.items():
            runner.run([text])
            started = time.perf_counter()
            for _ in range(calls):
                runner.run([text])
            found[name].append(calls / (time.perf_counter() - started))
    return {name: median(each) for name, each in found.items()}


def errors(plan: JobPlan, texts: list[Text], expected: list[Tensor], runner: Runner) -> list[str]:
    assert plan.encoding
    actual = [runner.run([text])[0] for text in texts]
    probes = [Probe(text=text) for text in texts]
    found = {each.metric: each.value for each in figures(plan.encoding, probes, expected, actual)}
    if plan.kind == EMBEDDER:
        return [f"{1 - found['cosine']:.5f}", f"{found['cosine_worst']:.4f}"]
    return [f"{found['label_kl']:.2g}", f"{found['label_agreement']:.1%}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--peer", help="a repo with onnx/model_quantized.onnx")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    plan = plan_of(args.model, RECIPES[0])
    assert plan.encoding
    embeds = plan.kind == EMBEDDER
    files = {name: ours(args.model, name) for name in RECIPES + GGUF_RECIPES * embeds}
    if args.peer:
        files[args.peer] = Path(hf_hub_download(args.peer, "onnx/model_quantized.onnx"))
    else:
        files["optimum"] = optimum_onnx(plan, args.work)
    if embeds and shutil.which("llama-quantize"):
        files["Q8_0"] = stock_q8_0(args.model, args.work)

    program = load_program(plan.checkpoint, plan.context, args.work / "source")
    runners: dict[str, Runner] = {}
    for name, file in files.items():
        traits, _ = locate(file)
        shipped = shipped_with(file, traits.folder_of(file), plan.encoding, program.reader)
        runners[name] = formats.get_for_encoders(traits.name).load(shipped)
    examples = read_examples(RowFile(args.text), plan.encoding)
    texts = [each.text for each in examples[:: max(len(examples) // TEXTS, 1)][:TEXTS]]
    expected = original_of(plan.checkpoint, program.encoder, "cpu").outputs(texts)
    joined = " ".join(map(str, texts))
    timed = [
        speeds(runners, Reader(args.work / "source", length).cut(joined), calls, args.rounds)
        for length, calls in CALLS.items()
    ]

    measures = ("1 - cosine", "worst cosine") if embeds else ("KL", "same label")
    print_head("", "MB", *measures, *(f"texts/s at {length}" for length in CALLS))
    for name, file in files.items():
        size = locate(file)[0].model_bytes(file) / 1e6
        rates = (f"{each[name]:.1f}" for each in timed)
        print_row(name, f"{size:.2f}", *errors(plan, texts, expected, runners[name]), *rates)


if __name__ == "__main__":
    main()
