"""Time a file as `python -m`, in a process whose memory is llama.cpp's alone."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from edgeproof.errors import RunnerError
from edgeproof.formats.gguf.library import Llama, bridge
from edgeproof.process.memory import own_peak_mb
from edgeproof.process.signals import check_not_killed


def measure(
    file: Path, context: int, threads: int, prompt: list[int], new: int
) -> dict[str, float]:
    request = json.dumps([str(file), context, threads, prompt, new])
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=request.encode(), capture_output=True, check=False)
    check_not_killed("llama.cpp", done.returncode)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunnerError(f"llama.cpp ended with status {done.returncode}: {last}")
    return dict(json.loads(done.stdout))


def timed(llama: Llama, prompt: list[int], new: int) -> dict[str, float]:
    llama.forget_from(0)
    started = time.perf_counter()
    logits = llama.feed(prompt, 0)
    read = time.perf_counter()
    for position in range(len(prompt), len(prompt) + new):
        logits = llama.feed([int(logits.argmax())], position)
    return {
        "prefill_tok_s": len(prompt) / (read - started),
        "decode_tok_s": new / (time.perf_counter() - read),
    }


def _serve(file: str, context: int, threads: int, prompt: list[int], new: int) -> None:
    bridge()
    before = psutil.Process().memory_info().rss / 1e6
    llama = Llama(Path(file), context, threads)
    llama.feed(prompt[:2], 0)  # The weights are read on first use.
    print(json.dumps(timed(llama, prompt, new) | {"ram_mb": round(own_peak_mb() - before)}))


if __name__ == "__main__":
    _serve(*json.load(sys.stdin))
