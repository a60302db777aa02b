"""Install another tool in its own environment, and time its commands."""

import os
import subprocess
import sys
import time
from pathlib import Path

from edgeproof.process.memory import peak_mb
from edgeproof.records.base import Record


class Timing(Record):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def environment(folder: Path, *requirements: str) -> Path:
    """The `bin` folder of a virtual environment with these packages. Needs uv on PATH."""
    if not folder.exists():
        subprocess.run(["uv", "venv", "-q", "--python", "3.11", folder], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--python", folder, *requirements], check=True)
    return folder / "bin"


def timed_once(record: Path, *command: str | Path) -> Timing:
    """Run a slow conversion, unless `record` holds its timing from an earlier run."""
    if not record.exists():
        started = time.monotonic()
        with record.with_suffix(".log").open("wb") as log:
            child = subprocess.Popen(command, stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{command[0]} failed; see {log.name}")
        cpu = usage.ru_utime + usage.ru_stime
        Timing(seconds=time.monotonic() - started, cpu_seconds=cpu, peak_mb=peak_mb(usage)).write(
            record
        )
    return Timing.read(record)


def optimum_executorch(checkpoint: Path, work: Path) -> tuple[Path, Timing]:
    tools = environment(
        work / "optimum", "optimum-executorch==1.1.0", "executorch==1.4.1", "torch==2.13.0"
    )
    options = (
        "--task text-generation --recipe xnnpack --use_custom_sdpa --use_custom_kv_cache "
        "--qlinear 8da4w --qembedding 8w --max_seq_len 2048"
    )
    out = work / f"optimum-{checkpoint.name}"
    command = ["export", "executorch", "--model", str(checkpoint), "--output_dir", str(out)]
    timing = timed_once(
        out.with_name(f"{out.name}.json"), tools / "optimum-cli", *command, *options.split()
    )
    return out / "model.pte", timing


def executorch_example(shape: str, work: Path) -> tuple[Path, Timing]:
    file = work / f"{shape}-example.pte"
    command = (sys.executable, "-m", "benchmarks.executorch_examples", shape, file)
    return file, timed_once(file.with_suffix(".json"), *command)


def llm_compressor(checkpoint: Path, calibration: Path, work: Path) -> tuple[Path, Timing]:
    tools = environment(work.parent / "llm-compressor", "llmcompressor==0.12.0.2")
    script, out = Path(__file__).with_name("llm_compressor_awq.py"), work / "awq"
    work.mkdir(exist_ok=True)
    return out, timed_once(
        work / "awq.json", tools / "python", "-P", script, checkpoint, calibration, out
    )


def auto_round(checkpoint: Path, calibration: Path, work: Path) -> tuple[Path, Timing]:
    needed = ("auto-round==0.16.1", "compressed-tensors", "torch==2.13.0")
    tools = environment(work.parent / "auto-round", *needed)
    script = Path(__file__).with_name("auto_round_light.py")
    out = work / "auto-round"
    work.mkdir(exist_ok=True)
    command = (tools / "python", "-P", script, checkpoint, calibration, out)
    timing = timed_once(work / "auto-round.json", *command)
    return next(out.rglob("config.json")).parent, timing


def litert_torch(checkpoint: Path, recipe: str, context: int, work: Path) -> tuple[Path, Timing]:
    """`recipe` is the name that its quantiser has for one. All else is left at its default."""
    # It imports tensorflow without declaring it, and cannot be imported beside transformers 5.26.
    needed = ("litert-torch==0.10.0", "transformers==5.24.1", "tensorflow")
    tools = environment(work / "litert-torch", *needed)
    out = work / f"{checkpoint.name}-{recipe}"
    options = (f"--quantization_recipe={recipe}", f"--cache_length={context}")
    command = (tools / "litert-torch", "export_hf", checkpoint, out, *options)
    return out / "model.litertlm", timed_once(out.with_name(f"{out.name}.json"), *command)
