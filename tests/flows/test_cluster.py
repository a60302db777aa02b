"""Jobs on a real Ray cluster of two nodes, each with a workspace of its own."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from edgeproof.checkpoint.source import resolve
from edgeproof.checks.probes import passage
from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import EdgeproofError
from edgeproof.stages.exchange import Exchange
from edgeproof.workspace import Workspace
from tests.flows.adapters import adapter_without_its_base
from tests.flows.watch import Family, eventually, task_states
from tests.servers import free_ports, s3_client

EXCHANGE = "s3://models/exchange"
PATIENCE = {
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_health_check_timeout_ms": "600000",
}


@pytest.fixture(autouse=True)
def environment(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on loopback.
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    for name, value in PATIENCE.items():
        monkeypatch.setenv(name, value)


@contextmanager
def node(home, *options):
    log = home.with_suffix(".log")
    agents = [
        "dashboard-agent-listen",
        "dashboard-agent-grpc",
        "metrics-export",
        "runtime-env-agent",
    ]
    ports = dict(zip(agents, free_ports(4), strict=True)) | {"min-worker": 0, "max-worker": 0}
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("ray_node.py"),
        "start",
        "--block",
        *options,
    ]
    command += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--memory=8000000000"]
    command += ["--object-store-memory=100000000", "--disable-usage-stats", "--no-monitor"]
    command += [f"--{name}-port={port}" for name, port in ports.items()]
    variables = {"EDGEPROOF_HOME": home, "EDGEPROOF_BROWSER": "none", "PYTHONUNBUFFERED": 1}
    with Family(**variables) as family, log.open("w") as output:
        process = subprocess.Popen(
            command, env=family.environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            eventually(lambda: "runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def test_two_nodes_run_two_models_by_two_recipes(run, tiny, home, tmp_path):
    (port,) = free_ports(1)
    nodes, evaluation = [tmp_path / "a", tmp_path / "b"], tmp_path / "own.txt"
    evaluation.write_text(passage("prose")[:2000])
    settings = {
        "models": [tiny("qwen2"), tiny("mistral")],
        "recipes": [{"base": "xnnpack-8da8w", "vocabulary": 1000}, "xnnpack-fp32"],
        "evaluation": evaluation,
        "targets": tmp_path / "target",
        "ray": {"address": f"127.0.0.1:{port}", "exchange": EXCHANGE, "cpus": 1},
    }
    with ExitStack() as stack:
        # The path of a Unix socket has to be short.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        stack.enter_context(node(nodes[0], *head))
        stack.enter_context(node(nodes[1], f"--address=127.0.0.1:{port}"))
        outcomes = run("on-ray", **settings)
        (too_large,) = run("too-large", models=tiny("qwen3"), ray=settings["ray"] | {"cpus": 2})
        (unchecked,) = run("no-browser", **settings | {"models": tiny(), "recipes": "onnx-fp32"})
        lowered = [{path.name for path in each.glob("stages/lower/*.json")} for each in nodes]
        once_more = settings | {"models": tiny("qwen2"), "recipes": "xnnpack-fp32"}
        (forced,) = run("forced", force=True, **once_more)

    assert [(outcome.status, outcome.error) for outcome in outcomes] == [("passed", None)] * 4
    for outcome in outcomes:
        assert outcome.folder.is_relative_to(home)
        assert outcome.manifest.metrics["kl_evaluation"] < outcome.job.gates.max_kl
        assert (Path(outcome.published[0]) / "config.json").is_file()
    assert all(lowered)
    assert len(lowered[0] | lowered[1]) == 4
    assert not any((home / "stages/lower" / name).exists() for name in lowered[0] | lowered[1])
    assert task_states(home, "on-ray")["lower · tiny-qwen2 · xnnpack-fp32"] == "Completed"
    assert (forced.status, forced.cached) == ("passed", False)
    assert "Cached" not in task_states(home, "forced").values()
    assert "tiny-qwen2 has no more than 1,000 tokens" in " ".join(outcomes[0].manifest.warnings)
    assert (unchecked.refused, unchecked.published) == (True, ())
    assert "must be checked in Chromium, which the Ray node" in unchecked.error
    assert too_large.refused
    assert "No Ray node has the 2 CPUs" in too_large.error

    # A sweep's points are jobs like these, and the flow's machine publishes its choice.
    swept = run("swept", **settings | {"sweep": {"points": 1}, "targets": tmp_path / "smallest"})
    (chosen,) = [outcome for outcome in swept if outcome.published]
    sizes = [outcome.manifest.metrics["download_mb"] for outcome in swept]
    assert (chosen.chosen, chosen.manifest.metrics["download_mb"]) == (True, min(sizes))

    # With the cluster gone, what it made is still cached, and a new job says what is wrong.
    settings["models"].append(tiny("qwen3"))
    outcomes = run("ray-down", **settings)
    assert [(outcome.status, outcome.cached) for outcome in outcomes[:4]] == [("passed", True)] * 4
    assert f"cannot join a cluster at 127.0.0.1:{port}" in outcomes[4].error


def test_a_jobs_files_cross_through_s3_alone(tiny, tmp_path):
    sender, receiver = (Exchange(EXCHANGE, Workspace(tmp_path / name)) for name in "ab")
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "mine" / "model")
    (folder.parent / "own.txt").write_text("Text to calibrate on.")
    recipe = {"base": "xnnpack-8da4w", "calibration": folder.parent / "own.txt"}
    (code := folder.parent / "mine.py").write_text("def same(answer): ...")
    task = {"scoring": f"{code}:same", "answer_column": "stars"}
    (job,) = Pipeline(models=folder, recipes=recipe, **task).jobs()
    inputs = sender.send_inputs(job, resolve(job.model, sender.workspace))
    shutil.rmtree(folder.parent)

    job, checkpoint = receiver.receive_inputs(inputs)
    assert job.recipe.calibration.read_text() == "Text to calibrate on."
    assert (job.scoring.path.read_text(), job.scoring.name) == ("def same(answer): ...", "same")
    assert job.calibration_file.columns.answer == "stars"
    assert resolve(str(checkpoint.folder), receiver.workspace).key == inputs.checkpoint.key


def test_an_adapter_crosses_with_the_base_that_was_named(tmp_path):
    sender, receiver = (Exchange(EXCHANGE, Workspace(tmp_path / name)) for name in "ab")
    adapter, base = adapter_without_its_base(tmp_path / "mine")
    (job,) = Pipeline(models={"model": str(adapter), "base": str(base)}).jobs()
    inputs = sender.send_inputs(job, resolve(job.model, sender.workspace, job.base))
    weights = (base / "model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "mine")

    _, checkpoint = receiver.receive_inputs(inputs)
    assert checkpoint.key == inputs.checkpoint.key
    assert checkpoint.base.file("model.safetensors").read_bytes() == weights


def test_a_damaged_file_is_refused_and_sent_again(s3, tmp_path):
    exchange, path = Exchange(EXCHANGE, Workspace(tmp_path)), tmp_path / "weights"
    path.write_text("whole")
    digests = exchange.send({"weights": path})
    key = f"exchange/sha256/{digests['weights']}"
    s3_client(s3).put_object(Bucket="models", Key=key, Body=b"wrong")
    with pytest.raises(EdgeproofError, match="weights was damaged"):
        exchange.receive(digests)
    assert (exchange.receive(exchange.send({"weights": path})) / "weights").read_text() == "whole"


def test_a_missing_bucket_is_explained(tmp_path):
    (tmp_path / "weights").write_text("whole")
    with pytest.raises(EdgeproofError, match=r"ray\.exchange: cannot use s3://absent"):
        Exchange("s3://absent", Workspace(tmp_path)).receive({"weights": "0" * 64})
