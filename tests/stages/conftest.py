import pytest

from edgeproof.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty one. In the suite's own, a stage that another test has cached does not run."""
    monkeypatch.setenv("EDGEPROOF_HOME", str(tmp_path / "workspace"))
    return Workspace.open()
