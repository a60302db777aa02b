"""Time ONNX files against each other: python -m benchmarks.onnx_speed FILE... [--wasm]

Natively, on one thread and in CPU time, taking turns: figures that hold on a busy machine.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import onnxruntime as ort

from edgeproof.checkpoint.tokenizer import Tokenizer
from edgeproof.errors import RunnerError
from edgeproof.formats.onnx.folder import folder_of
from edgeproof.formats.onnx.running import javascript
from edgeproof.formats.onnx.running.runner import OnnxRunner, session_options

TEXT = (Path(__file__).parent / "texts/prose.txt").read_text(encoding="utf-8")
TOOLS = Path(".tools")
PROMPT, DECODED, ROUNDS = 400, 16, 3
Figures = dict[str, float | str]


def native(files: list[Path]) -> list[Figures]:
    tokens = Tokenizer(folder_of(files[0])).plain(TEXT)
    runners = [OnnxRunner(x, 2048, ort.InferenceSession(x, session_options(1))) for x in files]
    prefill: list[list[float]] = [[] for _ in files]
    decode: list[list[float]] = [[] for _ in files]

    def step(fed: list[int], times: list[list[float]]) -> None:
        for runner, seconds in zip(runners, times, strict=True):
            started = time.process_time()
            runner.feed(fed)
            seconds.append(time.process_time() - started)

    for _ in range(ROUNDS):
        for runner in runners:
            runner.reset()
        step(tokens[:PROMPT], prefill)
        for token in tokens[PROMPT : PROMPT + DECODED]:
            step([token], decode)
    return [
        {"prefill tok/s": PROMPT / median(first), "decode tok/s": 1 / median(rest)}
        for first, rest in zip(prefill, decode, strict=True)
    ]


def wasm(file: Path, prompt: int, decoded: int = DECODED, threads: int = 1) -> Figures:
    """In Chromium, by the clock."""
    tokenizer = Tokenizer(folder_of(file))
    question = tokenizer.decode(tokenizer.encode(TEXT)[:prompt])
    request = javascript.Request(
        questions=(question,), tokens=decoded, stops=tuple(tokenizer.stop_ids)
    )
    try:
        report = javascript.run(file, "wasm", request, TOOLS, threads)
    except RunnerError as error:
        return {"WASM": f"fails: {error}"}
    (answer,) = report.answers
    return {
        "WASM": f"{len(answer.prompt)} tokens, then {tokenizer.decode(answer.answer)!r}",
        "WASM load s": report.load_seconds,
        "WASM first token s": answer.seconds[0],
        "WASM decode tok/s": 1 / median(answer.seconds[1:]),
    }


def show(name: object, figures: Figures) -> None:
    print(name)
    for key, value in figures.items():
        print(f"  {key:22}{value if isinstance(value, str) else format(value, '.4g')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--wasm", action="store_true", help="in Chromium, not natively")
    parser.add_argument("--prompt", type=int, default=16, help="tokens, for --wasm")
    parser.add_argument("--threads", type=int, default=1, help="for --wasm")
    args = parser.parse_args()
    browsed = (wasm(file, args.prompt, threads=args.threads) for file in args.files)
    found = browsed if args.wasm else native(args.files)
    for file, figures in zip(args.files, found, strict=True):
        show(file, figures)


if __name__ == "__main__":
    main()
