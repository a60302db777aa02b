import socket

import pytest

from edgeproof.config.pipeline import Pipeline
from edgeproof.errors import InputError
from edgeproof.service import servers
from edgeproof.service.up import up
from edgeproof.workspace import Workspace


@pytest.fixture
def holder(monkeypatch):
    """A socket on what stands for MLflow's default port."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        monkeypatch.setattr(servers, "MLFLOW_PORT", holder.getsockname()[1])
        yield holder


def test_mlflow_takes_its_default_port_only_where_it_is_free(holder, tmp_path):
    def port():
        server = servers.start_mlflow(Workspace(tmp_path), None)
        server.child.stop()
        return int(server.url.rpartition(":")[2])

    assert port() != servers.MLFLOW_PORT
    holder.close()
    assert port() == servers.MLFLOW_PORT


def test_a_port_that_was_named_is_never_exchanged(holder, tmp_path):
    port = servers.MLFLOW_PORT
    with pytest.raises(InputError, match=f"port {port} for MLflow"):
        servers.start_mlflow(Workspace(tmp_path), port)
    with pytest.raises(InputError, match=f"port {port} for Prefect"):
        up(Pipeline(models="owner/model"), port, 0)
