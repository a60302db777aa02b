"""What sliding layers cost late in a context: `python -m benchmarks.sliding GEMMA`.

The model's global layers are made sliding too, so that nothing else can grow with the position.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.building import build, plan_of, with_config
from benchmarks.quality import print_head, print_row, spread
from edgeproof.checkpoint.files import read_json
from edgeproof.formats.executorch.running.runner import PteRunner

POSITIONS, CONTEXT, ROUNDS, STEPS = (600, 8000), 8192, 5, 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    source = parser.parse_args().model.absolute()
    with TemporaryDirectory() as name:
        config = read_json(source / "config.json")
        config["layer_types"] = ["sliding_attention"] * config["num_hidden_layers"]
        folder = with_config(source, config, Path(name, "sliding"))
        plan = plan_of(str(folder), {"base": "xnnpack-8da8w", "methods": []}, CONTEXT)
        file = build(plan, checks=False)["lower"].folder / "model.pte"
    runners, memory = {}, {}
    for position in POSITIONS:
        runners[position] = PteRunner(file, CONTEXT)
        runners[position].feed(range(1000, 1600))
        warm = psutil.Process().memory_info().rss
        if position > 600:
            runners[position].feed(range(1600, 1000 + position))
        memory[position] = (psutil.Process().memory_info().rss - warm) / 1e6
    times: dict[int, list[float]] = {position: [] for position in POSITIONS}
    for _ in range(ROUNDS):
        for position, runner in runners.items():
            started = time.perf_counter()
            for token in range(STEPS):
                runner.feed([1000 + token])
            times[position].append(1000 * (time.perf_counter() - started) / STEPS)
    print_head("position", "ms a token", "MB more than at 600")
    for position in POSITIONS:
        print_row(position, spread(times[position], 1), f"{memory[position]:.1f}")


if __name__ == "__main__":
    main()
