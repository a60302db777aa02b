"""Every test talks only to servers that the tests start, and writes only to scratch folders."""

import os
import sys
import tempfile
from functools import cache

import pytest

SCRATCH = tempfile.TemporaryDirectory(prefix="edgeproof-tests-", ignore_cleanup_errors=True)
for inherited in (
    "PREFECT_API_URL",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_REGISTRY_URI",
    "HF_TOKEN",
    "AWS_PROFILE",
):
    os.environ.pop(inherited, None)
os.environ.update(
    EDGEPROOF_HOME=f"{SCRATCH.name}/workspace",
    PREFECT_HOME=f"{SCRATCH.name}/prefect",
    OMP_NUM_THREADS="1",  # Tiny models gain nothing from threads, and tests run side by side.
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


def pytest_runtest_setup(item):
    if sys.platform != "linux" and "gemm" in item.name.replace("gemma", ""):
        pytest.skip("gptqmodel is installed only on Linux")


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
