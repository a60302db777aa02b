"""Time a file with the engine's own benchmark, in a process whose memory is the engine's alone."""

from pathlib import Path

import litert_lm
import psutil

from edgeproof.formats.litertlm.running.engine import NO_CACHE, backend
from edgeproof.process.memory import own_peak_mb
from edgeproof.process.subprocesses import call


def measure(file: Path, context: int, prompt: int, new: int) -> dict[str, float]:
    """`prefill_tok_s` over `prompt` tokens, `decode_tok_s` over `new` more, and `ram_mb`."""
    return dict(call("LiteRT-LM", _measure, str(file), context, prompt, new))


def _measure(file: str, context: int, prompt: int, new: int) -> dict[str, float]:
    cpu = backend()
    before = psutil.Process().memory_info().rss / 1e6
    with litert_lm.Benchmark(file, cpu, prompt, new, context, NO_CACHE) as benchmark:
        benchmark.run()  # The first run allocates.
        found = benchmark.run()
    return {
        "prefill_tok_s": found.last_prefill_tokens_per_second,
        "decode_tok_s": found.last_decode_tokens_per_second,
        "ram_mb": round(own_peak_mb() - before),
    }
