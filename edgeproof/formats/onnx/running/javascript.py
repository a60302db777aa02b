"""Install the pinned npm packages, and run a model in Node or in a browser."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from filelock import FileLock

from edgeproof.errors import EdgeproofError, RunnerError
from edgeproof.formats.onnx.folder import folder_of, load_options
from edgeproof.formats.onnx.running.programs import find_browser, find_node
from edgeproof.formats.onnx.running.server import WEB, serving
from edgeproof.process import subprocesses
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
    texts: tuple[str, ...] = ()
    """For the tokenizer alone."""
    chats: tuple[dict[str, Any], ...] = ()
    """For the template alone: `messages`, `tools`, and whether to open an `answer`."""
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
    texts: list[list[int]]
    chats: list[list[int] | str]
    """The ids of each, or why the template refused it."""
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
        command = [npm, "install", "--loglevel=error", "--no-update-notifier", *flags]
        installed = subprocesses.run(command, cwd=packages, seconds=INSTALL_SECONDS)
        if installed.status != 0:
            said = " ".join(installed.errors.split()) or "it ran out of time"
            raise EdgeproofError(
                f"npm could not install Transformers.js ({said[:300]}). Check the network, or set "
                "EDGEPROOF_NODE=none to waive the checks in Node and the browser."
            )
        done.touch()
    return packages


def run(
    file: Path, provider: Provider, request: Request, tools: Path, threads: int | None = None
) -> Report:
    return Report(**report_of(file, provider, request, tools, threads))


def report_of(
    file: Path, provider: Provider, request: Record, tools: Path, threads: int | None = None
) -> dict[str, Any]:
    """Raises RunnerError if the file is at fault, and a plain EdgeproofError if the machine is."""
    packages = install(tools)
    folder = folder_of(file.absolute())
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
    return report


def _launch(job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Node's report. One with `error` blames the file, and one with `fault` the machine."""
    job_path = scratch / "job.json"
    report = scratch / "report.json"
    job_path.write_text(json.dumps(job))
    command = [find_node(), WEB / "launch.mjs", job_path, report]
    try:
        # When its pipe closes, it ends its browser.
        node = subprocesses.Subprocess(command, scratch / "log", grace_seconds=5)
    except OSError as error:
        return {"fault": str(error)}
    with node:
        status = node.wait(RUN_SECONDS)
    if status is None:
        return {"fault": f"it took over {RUN_SECONDS} s"}
    check_not_killed("Node", status)
    if report.exists() and report.stat().st_size:
        return dict(json.loads(report.read_bytes()))
    # An empty report says that Node had started well, and was running the model itself.
    blame = "error" if report.exists() and -status in FAULTS else "fault"
    return {blame: f"Node exited with status {status}. {node.last_lines()}".strip()}
