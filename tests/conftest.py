"""Every test talks only to servers that the tests start, and writes only to scratch folders."""

import gc
import os
import shlex
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
LONGEST_FIRST = (
    "flows/test_service.py",
    "formats/test_onnx_web.py",
    "flows/test_cluster.py",
    "cli/test_commands.py",
    "checks/test_gates.py",
    "flows/test_interrupted.py",
    "encoders/test_gates.py",
    "formats/litertlm/test_gates.py",
    "formats/test_fallback.py",
    "formats/test_old_executorch.py",
    "flows/test_local.py",
    "stages/test_task.py",
    "quantize/test_quantizer.py",
    "formats/test_usage.py",
    "formats/test_awq.py",
    "formats/test_pt2.py",
    "process/test_stages.py",
    "formats/test_onnx_page.py",
    "formats/test_executorch.py",
    "formats/gguf/test_gates.py",
    "formats/gguf/test_servers.py",
    "tracking/test_server.py",
)
"""The other files follow, so that no worker is left alone with one of these at the end."""

gc.set_threshold(50_000)  # The default spends a quarter of the imports' time on collections.
SCRATCH = tempfile.TemporaryDirectory(prefix="edgeproof-tests-", ignore_cleanup_errors=True)
# Workers inherit this from the process that starts them, and so share each stage.
WORKSPACE = os.environ.setdefault("EDGEPROOF_TEST_WORKSPACE", f"{SCRATCH.name}/workspace")
for inherited in (
    "PREFECT_API_URL",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "HF_TOKEN",
    "AWS_PROFILE",
):
    os.environ.pop(inherited, None)
os.environ.update(
    EDGEPROOF_HOME=WORKSPACE,
    PREFECT_HOME=f"{SCRATCH.name}/prefect",
    OMP_NUM_THREADS="1",  # Tiny models gain nothing from threads, and tests run side by side.
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
)


def pytest_collection_modifyitems(items):
    ranks = {TESTS / name: rank for rank, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))
    gc.freeze()  # So that a stage's own `gc.collect()` does not walk through every import.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report each frozen object as a leak.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook, since a test's fixtures of every scope may run stages too."""
    if not item.get_closest_marker("in_process") or item.get_closest_marker("in_children"):
        return (yield)
    from tests.in_process import stages_in_process

    with stages_in_process():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


def pytest_runtest_setup(item):
    if sys.platform != "linux" and "gemm" in item.name.replace("gemma", ""):
        pytest.skip("gptqmodel is installed only on Linux")


@pytest.fixture(autouse=True)
def seeded():
    """So that a test's random tensors do not depend on the tests that ran before it."""
    import torch

    torch.default_generator.manual_seed(0)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty one. In the suite's own, a stage that another test has cached does not run."""
    from edgeproof.workspace import Workspace

    monkeypatch.setenv("EDGEPROOF_HOME", str(tmp_path / "workspace"))
    return Workspace.open()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint. Tests that change it must copy it first."""
    from tests import models

    @cache
    def folder(family="gemma3", seed=0):
        path = tmp_path_factory.mktemp("models") / f"tiny-{family}"
        return models.save(models.tiny_model(family, seed), path)

    return folder


@pytest.fixture
def pasted(monkeypatch):
    """The job that a command would run, if it were pasted into a shell."""
    from edgeproof import api, cli

    class Started(Exception):
        pass

    def stop(pipeline, *more):
        raise Started(pipeline)

    def run(command):
        with pytest.raises(Started) as caught:
            cli.app(shlex.split(command)[1:])
        (job,) = caught.value.args[0].jobs()
        return job

    monkeypatch.setattr(api, "Matrix", stop)
    return run
