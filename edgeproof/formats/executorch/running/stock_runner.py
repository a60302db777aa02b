"""Run prompts through ExecuTorch's own `TextLLMRunner`.

It needs a process to itself: it prints tokens to C's stdout, its Python callback raises on a part
of a UTF-8 character, and it aborts on some faults.
"""

import ctypes
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from edgeproof.process.memory import own_peak_mb
from edgeproof.process.subprocesses import call
from edgeproof.records.base import Record


class Reply(Record):
    error: str | None = None
    text: str = ""
    prompt_tokens: int = 0
    new_tokens: int = 0
    prefill_tok_s: float = 0
    decode_tok_s: float = 0


class Session(Record):
    replies: list[Reply]
    load_seconds: float
    ram_mb: float
    """The peak, less what Python and the libraries held before the model was loaded."""


def run_stock(model: Path, tokenizer: Path, prompts: list[tuple[str, int]]) -> Session:
    """Each prompt comes with the number of tokens to generate, greedily."""
    arguments = (str(model), str(tokenizer), prompts)
    return Session(**call("TextLLMRunner", _run, *arguments, cause=r"Unsupported .*"))


def _generate(runner: Any, prompt: str, count: int) -> Reply:
    from executorch.extension.llm.runner import GenerationConfig

    reports: list[dict[str, Any]] = []
    runner.reset()
    with tempfile.TemporaryFile() as printed:
        os.dup2(printed.fileno(), 1)
        try:
            config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0)
            runner.generate(
                prompt, config, None, lambda s: reports.append(json.loads(s.to_json_string()))
            )
        except RuntimeError as error:
            return Reply(error=str(error))
        ctypes.CDLL(None).fflush(None)
        printed.seek(0)
        text = printed.read().decode(errors="replace").rpartition("\nPyTorchObserver")[0]
    (stats,) = reports
    prefill = stats["prompt_eval_end_ms"] - stats["inference_start_ms"]
    decode = stats["inference_end_ms"] - stats["prompt_eval_end_ms"]
    return Reply(
        text=text,
        prompt_tokens=stats["prompt_tokens"],
        new_tokens=stats["generated_tokens"] + 1,
        prefill_tok_s=1000 * stats["prompt_tokens"] / max(prefill, 1),
        decode_tok_s=1000 * stats["generated_tokens"] / max(decode, 1),
    )


def _run(model: str, tokenizer: str, prompts: list[tuple[str, int]]) -> dict[str, Any]:
    from edgeproof.formats.executorch.library import load_runtime

    load_runtime()
    from executorch.extension.llm.runner import TextLLMRunner

    before = psutil.Process().memory_info().rss / 1e6
    started = time.perf_counter()
    runner = TextLLMRunner(model, tokenizer)
    _generate(runner, prompts[0][0][:1], 1)  # The model is loaded on first use.
    loaded = time.perf_counter() - started
    replies = [_generate(runner, prompt, count) for prompt, count in prompts]
    return Session(replies=replies, load_seconds=loaded, ram_mb=own_peak_mb() - before).model_dump()
