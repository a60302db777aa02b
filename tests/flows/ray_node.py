"""The `ray` command, for nodes that stay on loopback and can start on a busy machine."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from ray._private import ray_constants
from ray._private.node import Node
from ray.scripts import scripts

START_RAYLET = Node.start_raylet


def start_raylet(node, *args, **options):
    """A raylet aborts unless its agent has reported this port, which we chose, in 15 seconds."""
    report = Path(node.get_session_dir_path(), f"dashboard_agent_listen_port_{node._node_id}")
    report.write_text(str(node._ray_params.dashboard_agent_listen_port))
    START_RAYLET(node, *args, **options)


if __name__ == "__main__":
    # With usage statistics off, a head's API server still asks the cloud metadata addresses where
    # it is, and tells Ray's makers that statistics are off. Jobs do not need that server.
    # The setting that keeps Ray on loopback also makes its command refuse a second node.
    constants = SimpleNamespace(**vars(ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    with (
        mock.patch.object(scripts, "ray_constants", constants),
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_raylet", start_raylet),
    ):
        scripts.main()
