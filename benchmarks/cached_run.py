"""What a fully cached run costs beyond starting Prefect and MLflow, for 2 jobs and for 20.

python -m benchmarks.cached_run MODEL
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The same embedded server and tracking store, with a flow that does nothing.
EMPTY_RUN = """
from edgeproof.service import servers
from edgeproof.workspace import Workspace

workspace = Workspace.open()
server = servers.start_prefect(workspace)
with servers.prefect_home(workspace):
    from prefect import flow
    from prefect.settings import temporary_settings
from edgeproof.tracking.runs import Tracker

Tracker(workspace)
server.wait()
with temporary_settings({"api.url": f"{server.url}/api"}):
    flow(name="empty")(lambda: None)()
server.child.stop()
"""


def timed(command: list[str]) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - start, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="xnnpack-8da8w")
    parser.add_argument("--context", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = str(Path(options.model).absolute()) if Path(options.model).is_dir() else options.model

    with tempfile.TemporaryDirectory() as folder:
        commands = {"an empty flow": [sys.executable, "-c", EMPTY_RUN]}
        for count in (2, 20):
            # Under its own name each job has its own package, MLflow run and registered model.
            models = [{"model": model, "name": f"model-{index}"} for index in range(count)]
            path = Path(folder, f"{count}.yaml")
            settings = {"models": models, "recipes": options.recipe, "context": options.context}
            path.write_text(json.dumps(settings))
            run = [sys.executable, "-m", "edgeproof", "run", str(path), "--json"]
            commands[f"{count} cached jobs"] = run
        timed(commands["20 cached jobs"])  # Fills the cache.

        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(options.repeats):
            for name, command in commands.items():
                elapsed, output = timed(command)
                if not all(job["cached"] for job in json.loads(output or "[]")):
                    sys.exit(f"The run of {name} converted something, so its time says nothing.")
                seconds[name].append(elapsed)

    print("| run | median, s | range, s |\n|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {statistics.median(times):.1f} | {min(times):.1f} to {max(times):.1f} |")


if __name__ == "__main__":
    main()
