"""Keep MLflow's `published` alias on what a place holds, after a publish or a rollback."""

import logging

from edgeproof.errors import EdgeproofError
from edgeproof.publish.release import Published
from edgeproof.tracking.connection import connect, explained, has_store, registry_uri, tracking_uri
from edgeproof.workspace import Workspace

logger = logging.getLogger(__name__)


def follow(published: Published) -> None:
    """The release has happened, so MLflow's failure is only a warning."""
    workspace = Workspace.open()
    if not has_store(workspace):
        return
    from edgeproof.tracking.registry import Registry

    uri = tracking_uri(workspace)
    try:
        with explained(uri), workspace.lock("mlflow"):
            registry = Registry(connect(uri), workspace)
        with explained(registry_uri(uri)):
            for manifest in published.manifests:
                registry.follow(manifest, published.removed)
    except EdgeproofError as error:
        logger.warning("The release stands, but the alias `published` was not moved. %s", error)
