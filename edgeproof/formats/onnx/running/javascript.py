"""Install the pinned npm packages, and run a model in Node or in a browser."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from filelock import FileLock

from edgeproof.errors import EdgeproofError, RunnerError
from edgeproof.formats.onnx.folder import folder_of, load_options
from edgeproof.formats.onnx.running.programs import find_browser, find_node
from edgeproof.formats.onnx.running.server import WEB, serving
from edgeproof.process.signals import FAULTS, check_not_killed
from edgeproof.records.base import Record, sha256

INSTALL_SECONDS = 900
RUN_SECONDS = 1800
Provider = Literal["cpu", "wasm", "webgpu"]
"""cpu runs in Node. The others run in the browser, webgpu on its software adapter."""


class Batch(Record):
    steps: list[list[list[int]]]
    """The tokens of each step, [rows, new tokens]."""
    padding: list[int]
    """How many of each row's first tokens are padding."""
    keep: int


class Request(Record):
    batches: tuple[Batch, ...] = ()
    prompts: tuple[Any, ...] = ()
    """Texts, chats, or dicts of `messages` and `tools`, whose tokens are wanted."""
    questions: tuple[Any, ...] = ()
    """Texts or chats, each to be answered with `tokens` tokens, none of them in `stops`."""
    tokens: int = 8
    stops: tuple[int, ...] = ()
    forced_stops: tuple[int, ...] = ()


class Answer(Record):
    prompt: list[int]
    answer: list[int]
    seconds: list[float]
    """For each token. The first includes the prompt."""


class Report(Record):
    version: str
    load_seconds: float
    logits: list[list[str]]
    """For each batch and step, the last row's kept logits as base64 fp32."""
    prompts: list[list[int]]
    answers: list[Answer]
    ignored_stops: list[int]
    shaders: tuple[str, ...] = ()
    """The source of each one that WebGPU compiled."""
    largest_buffer: int = 0
    """On WebGPU, in bytes."""


def install(tools: Path) -> Path:
    """The folder that holds node_modules."""
    packages = tools.absolute() / f"web-{sha256(WEB / 'package.json')[:12]}"
    done = packages / "installed"
    packages.mkdir(parents=True, exist_ok=True)
    with FileLock(packages / "lock"):
        if done.exists():
            return packages
        npm = shutil.which("npm")
        if not npm:
            raise EdgeproofError(
                "Transformers.js is installed with npm. Install Node.js 20 or later."
            )
        shutil.rmtree(packages / "node_modules", ignore_errors=True)
        shutil.copy(WEB / "package.json", packages)
        flags = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
        try:
            subprocess.run(
                [npm, "install", "--loglevel=error", "--no-update-notifier", *flags],
                cwd=packages,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
                timeout=INSTALL_SECONDS,
            )
        except (subprocess.SubprocessError, OSError) as error:
            stderr = getattr(error, "stderr", None) or str(error).encode()
            said = " ".join(stderr.decode(errors="replace").split())
            raise EdgeproofError(
                f"npm could not install Transformers.js ({said[:300]}). Check the network, or set "
                "EDGEPROOF_NODE=none to waive the checks in Node and the browser."
            ) from None
        done.touch()
    return packages


def run(
    file: Path, provider: Provider, request: Request, tools: Path, threads: int | None = None
) -> Report:
    """Raises RunnerError if the file is at fault, and a plain EdgeproofError if the machine is."""
    packages, folder = install(tools), folder_of(file.absolute())
    options = load_options(file.absolute()) | ({"device": provider} if provider == "webgpu" else {})
    job = {
        "packages": str(packages),
        "folder": str(folder),
        "threads": threads,
        "request": request.model_dump() | {"options": options},
    }
    with ExitStack() as stack:
        if provider != "cpu":
            job |= {
                "browser": find_browser(),
                "url": stack.enter_context(serving(folder, packages)),
            }
        report = _launch(job, Path(stack.enter_context(TemporaryDirectory(prefix="edgeproof-"))))
    if "fault" in report:
        name, variable = ("Node", "NODE") if provider == "cpu" else ("The browser", "BROWSER")
        raise EdgeproofError(
            f"{name} could not finish its check ({report['fault']}). Run again, or name another "
            f"program in EDGEPROOF_{variable}, where `none` waives the check."
        )
    if "error" in report:  # It is published, so it must not name this machine's folders.
        raise RunnerError(report["error"].replace(str(folder), "."))
    return Report(**report)


def _launch(job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    job_path, report, log = scratch / "job.json", scratch / "report.json", scratch / "log"
    job_path.write_text(json.dumps(job))
    command = [str(find_node()), str(WEB / "launch.mjs"), str(job_path), str(report)]
    with log.open("wb") as output:
        try:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
        except OSError as error:
            return {"fault": str(error)}
    try:
        child.wait(RUN_SECONDS)
    except subprocess.TimeoutExpired:
        return {"fault": f"it took over {RUN_SECONDS} s"}
    finally:
        try:
            child.communicate(timeout=5)  # Closes stdin, at which the child ends its browser.
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
    check_not_killed("Node", child.returncode)
    if report.exists() and (text := report.read_bytes()):
        return dict(json.loads(text))
    last = log.read_text(errors="replace").strip().splitlines()[-1:]
    # An empty report says that Node had started well, and was running the model itself.
    blame = "error" if report.exists() and -child.returncode in FAULTS else "fault"
    return {blame: " ".join([f"Node exited with status {child.returncode}.", *last])}
