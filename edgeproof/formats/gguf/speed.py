"""Time a file in a process whose memory is llama.cpp's alone."""

import time
from pathlib import Path

import psutil

from edgeproof.formats.gguf.library import Llama, bridge
from edgeproof.process.memory import own_peak_mb
from edgeproof.process.subprocesses import call


def measure(
    file: Path, context: int, threads: int, prompt: list[int], new: int
) -> dict[str, float]:
    """`prefill_tok_s`, `decode_tok_s` over `new` tokens, and `ram_mb`."""
    return dict(call("llama.cpp", _measure, str(file), context, threads, prompt, new))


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


def _measure(
    file: str, context: int, threads: int, prompt: list[int], new: int
) -> dict[str, float]:
    bridge()
    before = psutil.Process().memory_info().rss / 1e6
    llama = Llama(Path(file), context, threads)
    llama.feed(prompt[:2], 0)  # The weights are read on first use.
    return timed(llama, prompt, new) | {"ram_mb": round(own_peak_mb() - before)}
