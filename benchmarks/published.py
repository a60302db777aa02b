"""Published shapes, converted and timed: `python -m benchmarks.published SHAPE... --work DIR`.

The weights are random, so they are plainly rounded, and no gate runs.
Each is set beside ExecuTorch's own export of the same shape.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import torch

from benchmarks.building import build, plan_of
from benchmarks.peers import Timing, executorch_example
from benchmarks.quality import print_head, print_row, spread
from benchmarks.random_models import SHAPES, write_random
from edgeproof.checkpoint.load import load_model
from edgeproof.config.pipeline import DEFAULT_CONTEXT
from edgeproof.config.recipe import ExecutorchRecipe
from edgeproof.formats import FORMATS
from edgeproof.formats.executorch.library import load_runtime
from edgeproof.formats.executorch.running.stock_runner import run_stock
from edgeproof.formats.executorch.writing.lower import write_pte
from edgeproof.formats.litertlm.running.speed import measure
from edgeproof.formats.locate import locate
from edgeproof.graph.trace import trace
from edgeproof.process.memory import own_peak_mb
from edgeproof.quantize.goal import Goal
from edgeproof.quantize.graph_network import GraphNetwork
from edgeproof.quantize.model import quantize_model
from edgeproof.quantize.store import Weights
from edgeproof.records.base import fingerprint
from edgeproof.records.manifest import DIRECT

PROMPT, NEW_TOKENS = "the sea " * 16, 32
"""A token for each of its 128 bytes."""
UNSTOCKED = "gemma4-e2b"
"""The peer's file of this shape is not for the stock runner, so both are called directly."""
Speeds = tuple[float, float]


def convert(checkpoint: Path, group_size: str, base: str = "xnnpack-8da4w") -> tuple[Path, Timing]:
    """Every layer has 4 bits. A cached file reports the run that made it."""
    plan = plan_of(str(checkpoint), {"base": base, "methods": ["rotate"], "group_size": group_size})
    keys = {stage: fingerprint(key, "uncalibrated") for stage, key in plan.stage_keys.items()}
    del keys["calibrate"]
    before, entries = _cpu_seconds(), build(plan.but(stage_keys=keys), checks=False)
    seconds, peak = _cpu_seconds() - before, max(e.usage.peak_mb for e in entries.values())
    if not (record := checkpoint.with_name(f"{keys['lower']}.json")).exists():
        waited = sum(entry.usage.seconds for entry in entries.values())
        Timing(seconds=waited, cpu_seconds=seconds, peak_mb=peak).write(record)
    return locate(entries["lower"].folder)[1], Timing.read(record)


def write_default(checkpoint: Path) -> tuple[Path, Timing]:
    """The default's rotations and mix of layouts, with no goal: random weights would meet none."""
    file = checkpoint.with_name(f"{checkpoint.name}-default.pte")
    record = file.with_suffix(".json")
    if record.exists():
        return file, Timing.read(record)
    started = time.monotonic()
    before = _cpu_seconds()
    plan = plan_of(str(checkpoint), {"base": "xnnpack-8da4w", "methods": ["rotate"]})
    recipe = plan.job.recipe
    model = load_model(plan.checkpoint)
    graph = trace(checkpoint.name, model, DEFAULT_CONTEXT)
    rows = torch.randint(graph.vocabulary, (3, 128), generator=torch.Generator().manual_seed(0))
    with TemporaryDirectory() as folder:
        weights = Weights(model.get_parameter, Path(folder))
        network = GraphNetwork(graph, weights, FORMATS[recipe.format].scheme(recipe, DIRECT))
        quantize_model(network, recipe, rows, Goal(max_kl=math.inf, min_top1=0))
        chunk = recipe.of(ExecutorchRecipe).prefill_chunk
        write_pte(file, graph, weights, DEFAULT_CONTEXT, chunk, bos_id=0, stop_ids=[0])
    seconds = time.monotonic() - started
    Timing(seconds=seconds, cpu_seconds=_cpu_seconds() - before, peak_mb=own_peak_mb()).write(
        record
    )
    return file, Timing.read(record)


def _cpu_seconds() -> float:
    """Of this process, and of the stages' own, which a server forks."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return float(sum(sum(process.cpu_times()[:4]) for process in processes))


def in_stock_runner(file: Path, checkpoint: Path) -> Speeds:
    (reply,) = run_stock(file, checkpoint / "tokenizer.json", [(PROMPT, NEW_TOKENS)]).replies
    if reply.error:
        raise SystemExit(f"{file}: {reply.error}")
    return reply.prefill_tok_s, reply.decode_tok_s


def called_directly(file: Path, checkpoint: Path) -> Speeds:
    program = load_runtime().load_program(file)
    ours, width = "forward" in program.method_names, SHAPES[checkpoint.name]["hidden_size"]
    method = program.load_method("forward" if ours else "text_decoder")

    def seconds(start: int, count: int) -> float:
        tokens, positions = torch.arange(count)[None] + 1, torch.arange(count) + start
        rest = (positions[:1],) if ours else (positions, torch.zeros(1, count, width))
        started = time.perf_counter()
        method.execute((tokens, *rest))
        return time.perf_counter() - started

    seconds(0, 1)
    prefill = len(PROMPT) / seconds(0, len(PROMPT))
    return prefill, NEW_TOKENS / sum(seconds(len(PROMPT) + at, 1) for at in range(NEW_TOKENS))


def print_litertlm(checkpoint: Path, group_size: str) -> None:
    file, timing = convert(checkpoint, group_size, "litertlm-q4")
    found = measure(file, DEFAULT_CONTEXT, len(PROMPT), NEW_TOKENS)
    print_row(
        f"{checkpoint.name}, litertlm-q4, group_size: {group_size}",
        f"{file.stat().st_size / 1e6:.0f}",
        f"{timing.cpu_seconds:.0f}",
        f"{timing.peak_mb / 1e3:.1f}",
        *(f"{found[name]:.1f}" for name in ("prefill_tok_s", "decode_tok_s")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--work", type=Path, required=True, help="keeps the weights and the peers")
    parser.add_argument("--group-sizes", nargs="+", default=["32", "row"])
    parser.add_argument("--default", action="store_true", help="add the default's mix of layouts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--litertlm", action="store_true", help="that format, with no peer")
    args = parser.parse_args()
    print_head("", "MB", "CPU s", "peak GB", "prefill tok/s", "decode tok/s")
    for shape in args.shapes:
        if not ((checkpoint := args.work.absolute() / shape) / "model.safetensors").exists():
            write_random(shape, checkpoint)
        if args.litertlm:
            for size in args.group_sizes:
                print_litertlm(checkpoint, size)
            continue
        files = {f"group_size: {size}": convert(checkpoint, size) for size in args.group_sizes}
        if args.default:
            files["default"] = write_default(checkpoint)
        files["ExecuTorch"] = executorch_example(shape, args.work)
        run: Callable[..., Speeds] = called_directly if shape == UNSTOCKED else in_stock_runner
        rounds = [[run(file, checkpoint) for file, _ in files.values()] for _ in range(args.rounds)]
        speeds = torch.tensor(rounds).permute(1, 2, 0).tolist()  # [files, kinds, rounds]
        for (name, (file, timing)), own in zip(files.items(), speeds, strict=True):
            pairs = zip(own, speeds[-1], strict=True)
            print_row(
                f"{shape}, {name}",
                f"{file.stat().st_size / 1e6:.0f}",
                f"{timing.cpu_seconds:.0f}",
                f"{timing.peak_mb / 1e3:.1f}",
                *(f"{spread(one, 1)}, {median(one) / median(peer):.2f}×" for one, peer in pairs),
            )


if __name__ == "__main__":
    main()
